"""The relations that users' SQL can name."""

import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import NslabelsError
from nslabels.options.base import Location
from nslabels.options.selection import DEFAULT_MANIFEST
from nslabels.relations import catalog
from nslabels.relations.drift import define_drift
from nslabels.relations.views import SEEN_WHEN_SELECTING, Views
from nslabels.store import Store, decisions, failures, manifests, predictions
from nslabels.store.connection import Relation, define, literal
from nslabels.store.images import Images
from nslabels.store.records import Manifest

# The relations that are small enough to build whole. A new one needs only a line here.
_TABLES: dict[str, Callable[[Store], pa.Table]] = {
    "classes": catalog.classes,
    "iterations": catalog.iterations,
    "models": catalog.models,
    "manifests": catalog.manifests,
    "runs": catalog.runs,
    "metrics": catalog.metrics,
    "robustness": catalog.robustness,
    "predictions": predictions.relation,
    "decisions": lambda store: decisions.relation(Images(store)),
    "failures": lambda store: failures.read(store).select(["path", "reason"]),
}
RELATIONS = ("images", "labels", "latest", "drift", "manifest", "corrections", "label_issues", *_TABLES)


def define_relations(views: Views, text: str, manifest: Location | None = None) -> None:
    """Define the relations that `text` may use. Opening the rest would cost time for nothing."""
    store = views.store
    words = set(re.findall(r"\w+", text.lower()))
    if words & {"show", "information_schema"}:
        words |= set(RELATIONS)
    words -= views.defined
    views.defined |= words
    if "labels" in words:
        views.create("labels", views.labels(store.complete_iterations()))
    if "latest" in words:
        views.create("latest", views.labels(store.complete_iterations()[-1:]))
    if "drift" in words:
        define_drift(views)
    if "manifest" in words:
        views.create("manifest", _manifest_rows(views, manifest))
    if "label_issues" in words:
        views.db.register("label_issues", _label_issues(views, is_read="label_issues" in text.lower()))
    for name in words & _TABLES.keys():
        table = _TABLES[name](store)
        if views.selecting and {"split", "true_label"} <= set(table.column_names):
            table = table.filter(pc.field("split").isin(SEEN_WHEN_SELECTING))
        views.db.register(name, table)


def _label_issues(views: Views, *, is_read: bool) -> pa.Table:
    """Return the audit. It takes seconds, so a mere list of the relations gets only its columns."""
    from nslabels.active import audit

    table = audit.label_issues(views.images) if is_read else audit.SCHEMA.empty_table()
    return table.filter(pc.field("split") != "test") if views.selecting else table


def _manifest_rows(views: Views, location: Location | None) -> str:
    store = views.store
    stored = store.kept_manifests()
    try:
        if location is None and stored and not Path(DEFAULT_MANIFEST).exists():
            chosen = stored[-1]
        else:
            chosen = manifests.identify(store, location or DEFAULT_MANIFEST)
    except NslabelsError as error:
        # `manifest` is a column too, so fail only if the relation is read.
        columns = "0 AS id, '' AS path, '' AS label, 0.0 AS conf, 0 AS repeats, 0.0 AS weight"
        return f"SELECT {columns} WHERE error({literal(str(error))})"
    return views.with_path(f"FROM {define_manifest(views, chosen)}")


def define_manifest(views: Views, manifest: Manifest) -> Relation:
    """Define a manifest's stored rows, with its classes by today's names."""
    rows = views.register_by_id("_stored_manifest", manifests.open_manifest(views.store, manifest))
    aliases = views.store.class_changes.aliases
    if not aliases:
        return rows
    former = define(views.db, "former_names", list(aliases))
    current = define(views.db, "current_names", list(aliases.values()))
    label = f"coalesce({current}[list_position({former}, label)], label)"
    return views.create("_manifest", f"SELECT * REPLACE ({label} AS label) FROM {rows}")
