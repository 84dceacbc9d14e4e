"""`sql`: one read-only statement over the store."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from nslabels.errors import NslabelsError, require
from nslabels.options.base import Location
from nslabels.options.selection import DEFAULT_MANIFEST, SqlOptions
from nslabels.relations import catalog
from nslabels.relations.drift import define_drift
from nslabels.relations.views import Views
from nslabels.store import Store, failures, manifests
from nslabels.store.connection import connect, literal, register
from nslabels.store.images import Images

# The relations that are small enough to build whole. A new one needs only a line here.
_TABLES: dict[str, Callable[[Store], pa.Table]] = {
    "classes": catalog.classes,
    "iterations": catalog.iterations,
    "models": catalog.models,
    "manifests": catalog.manifests,
    "runs": catalog.runs,
    "metrics": catalog.metrics,
    "robustness": catalog.robustness,
    "failures": lambda store: failures.read(store).select(["path", "reason"]),
}
RELATIONS = ("images", "labels", "latest", "drift", "manifest", "corrections", *_TABLES)
# DuckDB runs a PIVOT as several statements.
_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI)


def sql(options: SqlOptions) -> pa.Table:
    """Run one read-only statement and return its rows."""
    with statement(Store.open(options.store), options.query, options.manifest) as relation:
        return relation.to_arrow_table()


@contextmanager
def statement(store: Store, query: str, manifest: Location | None) -> Iterator[duckdb.DuckDBPyRelation]:
    """Check a user's statement, and yield its result unread. `manifest` is what the relation of that name shows."""
    with connect() as db, explained("The statement"):
        statements = db.extract_statements(query)
        require(len(statements) == 1, f"Give exactly one SQL statement, not {len(statements)}.")
        require(statements[0].type in _READS, "The store's SQL only reads: give a SELECT statement.")
        define_relations(Views(db, Images(store), query), query, manifest)
        yield db.sql(query)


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
    for name in words & _TABLES.keys():
        views.db.register(name, _TABLES[name](store))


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
    rows = register(views.db, "_manifest", manifests.open_manifest(store, chosen))
    return views.with_path(f"FROM {rows}")


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn DuckDB's complaints about users' SQL into our error."""
    try:
        yield
    except (duckdb.Error, OSError) as error:
        # An error in a streamed result comes through Arrow, as an OSError with no number.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        message = str(error).strip()
        if isinstance(error, duckdb.CatalogException) and "Table" in message:
            message = f"{message.splitlines()[0]} The relations are: {', '.join(RELATIONS)}."
        raise NslabelsError(f"{subject} failed. {message}") from None
