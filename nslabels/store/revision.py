"""Changing the `images` table: new rows and new decisions, with all that follows from them, in one commit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store import Store, decisions, migration, row_updates, tables
from nslabels.store.connection import connect
from nslabels.store.derivation import DERIVED, Derivation
from nslabels.store.images import HIDDEN, Images, search_keys
from nslabels.store.row_updates import conform

__all__ = ["Revision", "conform", "mark_near_copies", "revise", "upgraded"]


@dataclass(frozen=True, kw_only=True)
class Revision:
    """These are the changes of one commit."""

    # Whole rows as a source has them. Each replaces the row of its id, or is new if its id is the next one. They may
    # add metadata columns and widen their types. Of the derived columns, only a `split` of gone is read.
    rows: pa.Table | None = None
    derived: bool = False  # the rows have their derived columns, being new images on which nothing else bears
    decided: Sequence[pa.Table] = ()
    command: str = ""  # that made the decisions
    twins: pa.Table | None = None  # `id` and `_twin`
    recheck: tables.Ids = field(default_factory=lambda: np.empty(0, np.int64))  # images to derive again
    regroup: bool = False  # a column has become a grouping


@dataclass(frozen=True)
class Revised:
    images: Images  # as the commit left them
    batch: int | None  # of its decisions, if it had any


def revise(store: Store, plan: Callable[[Images], Revision]) -> Revised:
    """Commit the revision that `plan` returns. It sees the newest images, and is called again if those change first.

    Splits, labels and exclusions follow within the same commit, so no reader ever sees a val image without them.
    """
    while True:
        images = upgraded(store)
        revision = plan(images)
        with suppress(tables.Conflict):
            return _commit(images, revision)


def upgraded(store: Store) -> Images:
    """Return the newest images for a writer, having moved an older format's decisions to the log."""
    store.catalog.refresh()
    images = Images(store)
    while not images.has_log:
        with suppress(tables.Conflict):
            migration.migrate(images)
            images = Images(store)
            decided = decisions.read(images)["id"].to_numpy()
            _commit(images, Revision(recheck=decided, regroup=True))
        images = Images(store)
    return images


def mark_near_copies(store: Store, ids: tables.Ids, twins: tables.Ids) -> None:
    """Record that each of `ids` looks like the image at its place in `twins`, or like none if that is -1."""
    marks = pa.table({"id": ids, "_twin": pa.array(twins, pa.int64(), mask=twins < 0)}).sort_by("id")

    def plan(images: Images) -> Revision:
        stored = images.by_id.take(marks["id"].to_numpy(), ["_twin"])["_twin"]
        return Revision(twins=marks.filter(pc.not_equal(stored.fill_null(-1), marks["_twin"].fill_null(-1))))

    if len(ids):
        revise(store, plan)


def _commit(images: Images, revision: Revision) -> Revised:
    store = images.store
    written = _written_rows(images, revision)
    batch = pa.concat_tables([decisions.SCHEMA.empty_table(), *revision.decided])
    if not (len(written) or len(batch) or len(revision.recheck) or revision.regroup):
        return Revised(images, None)
    store.upgrade()
    state = images.log
    if revision.rows is not None and len(revision.rows):
        state = replace(state, syncs=state.syncs + 1)
    held_out_changed = revision.regroup
    if len(batch):
        undone = decisions.read(images, {"decision": batch["undoes"].drop_null().combine_chunks()})
        actions = {*batch["action"].unique().to_pylist(), *undone["action"].unique().to_pylist()}
        held_out_changed |= decisions.HOLD_OUT in actions
        batch = decisions.append(images, batch, revision.command)
        number = batch["batch"][0].as_py()
        state = replace(state, batch=number, abandoned=[*state.abandoned, *range(state.batch + 1, number)])
        if actions.intersection(decisions.CLASS_ACTIONS):
            earlier = decisions.with_actions(images, *decisions.CLASS_ACTIONS)
            state = replace(state, classes=decisions.class_changes(pa.concat_tables([earlier, batch])))

    changes = written
    if not revision.derived:
        with connect() as db:
            derivation = Derivation(db, images, written, batch)
            changes = derivation.changes(state.classes, revision.recheck, held_out_changed=held_out_changed)
    if not len(changes) and state == images.log:
        return Revised(images, None)
    ids = changes["id"].to_numpy()
    rows = _with_columns(_whole_rows(images, ids, written), changes, DERIVED).replace_schema_metadata(state.metadata())
    positions = images.by_id.positions(ids) if images.count else np.full(len(ids), -1)
    table = row_updates.commit(images.uri, images.stored, rows, positions)
    store.follow_classes(state.classes, own=True)
    with suppress(tables.Conflict):  # the next writer will do it
        table = tables.compact(images.uri, table)
    return Revised(Images(store, table.version), state.batch if len(batch) else None)


def _written_rows(images: Images, revision: Revision) -> pa.Table:
    """Return the revision's whole rows in id order, in the schema that the table is to have."""
    stored = pa.schema([*images.schema, *HIDDEN]) if images.stored is None else images.stored.schema.remove_metadata()
    if revision.twins is not None and len(revision.twins):
        rows = images.by_id.take(revision.twins["id"].to_numpy(), stored.names)
        return _with_columns(rows, revision.twins, ["_twin"])
    if revision.rows is None:
        return stored.empty_table()
    # Lance knows a column by its place, so new ones go last.
    fields = {field.name: field for field in [*stored, *revision.rows.schema]}
    rows = conform(revision.rows.sort_by("id"), pa.schema(fields.values()))
    ids = rows["id"].to_numpy()
    columns = {"_name_key": search_keys(rows["path"]), "_hash_key": search_keys(rows["hash"])}
    if (ids < images.count).any():  # a near-copy may have been marked since the source's rows were read
        columns["_twin"] = images.by_id.take(ids, ["_twin"])["_twin"]
    return _with_columns(rows, pa.table(columns), list(columns))


def _whole_rows(images: Images, ids: tables.Ids, written: pa.Table) -> pa.Table:
    """Return every column for `ids`, which are in order and include all that are `written`."""
    if len(ids) == len(written):
        return written
    others = np.setdiff1d(ids, written["id"].to_numpy(), assume_unique=True)
    stored = conform(images.by_id.take(others, images.table.schema.names), written.schema)
    return pa.concat_tables([written, stored]).sort_by("id")


def _with_columns(rows: pa.Table, values: pa.Table, names: list[str]) -> pa.Table:
    for name in names:
        index = rows.schema.get_field_index(name)
        rows = rows.set_column(index, rows.schema.field(index), values[name].cast(rows.schema.types[index]))
    return rows
