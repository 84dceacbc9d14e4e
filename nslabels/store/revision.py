"""Changing the `images` table: new and edited rows, and all that follows from them, in one commit."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store import Store, tables
from nslabels.store.connection import connect
from nslabels.store.groups import group_key
from nslabels.store.images import SCHEMA, Images
from nslabels.store.records import Grouping

_DERIVED = ["true_label", "human_label", "rejected", "corrected_at", "excluded", "selectable"]

# The derived columns of each image that the written rows bear on, where they differ from what is stored.
# An unread image has no hash, so it shares its content with nothing.
_CHANGES = """
WITH everything AS NOT MATERIALIZED (
    SELECT *, false AS _written FROM (FROM stored ANTI JOIN written USING (id))
    UNION ALL BY NAME SELECT *, true AS _written FROM written
), marked AS NOT MATERIALIZED (
    SELECT id, hash, split, last_split, true_label, human_label, rejected, corrected_at, near_copy_of, excluded,
           _written, grouped, _written OR grouped OR excluded = 'group' AS affected
    FROM (SELECT {in_held_out_group} AS grouped, {ours} FROM everything)
), touched AS (
    SELECT hash FROM marked WHERE affected UNION SELECT hash FROM stored SEMI JOIN written USING (id)
), related AS MATERIALIZED (
    FROM marked WHERE affected OR hash IN (FROM touched WHERE hash IS NOT NULL)
), contents AS (
    SELECT hash, bool_or(split IN ('val', 'test')) AS held_out, bool_or(split = 'labeled') AS labeled,
           bool_or(split = 'retired') AS retired, bool_or(grouped AND split <> 'gone') AS grouped,
           bool_or(last_split IN ('val', 'test')) AS was_held_out,
           bool_or(near_copy_of IS NOT NULL) AS near_copy,
           min(id) FILTER (split = 'unlabeled') AS first_in_pool, max(corrected_at) AS corrected_at,
           arg_max_null(human_label, corrected_at) AS human_label, arg_max(rejected, corrected_at) AS rejected
    FROM related WHERE hash IS NOT NULL GROUP BY hash
), derived AS (
    SELECT id, _written, r.excluded AS was_excluded, r.corrected_at AS was_corrected_at, split, true_label,
           if(c.hash IS NULL, r.human_label, c.human_label) AS new_label,
           coalesce(c.rejected, r.rejected) AS new_rejected, coalesce(c.corrected_at, r.corrected_at) AS new_time,
           CASE WHEN split IN ('gone', 'retired') THEN NULL
                WHEN new_rejected THEN 'rejected'
                WHEN split IN ('val', 'test') THEN NULL
                WHEN held_out OR ((labeled OR was_held_out) AND split = 'unlabeled') THEN 'leak'
                WHEN split = 'unlabeled' AND near_copy THEN 'near-copy'
                WHEN r.grouped OR c.grouped THEN 'group'
                WHEN split = 'labeled' THEN NULL
                WHEN retired THEN 'retired'
                WHEN id > first_in_pool THEN 'copy' END AS new_excluded
    FROM related r LEFT JOIN contents c ON r.hash = c.hash
)
SELECT id, if(split IN ('labeled', 'val', 'test'), coalesce(new_label, true_label), true_label) AS true_label,
       new_label AS human_label, new_rejected AS rejected, new_time AS corrected_at, new_excluded AS excluded,
       split = 'unlabeled' AND new_excluded IS NULL AS selectable
FROM derived
WHERE _written OR new_excluded IS DISTINCT FROM was_excluded OR new_time IS DISTINCT FROM was_corrected_at
ORDER BY id
"""


def revise(images: Images, rows: pa.Table) -> int | None:
    """Commit whole `rows`: each replaces the row of its id, or is new if its id is the next one.

    Their schema becomes the table's, so it may add metadata columns and widen their types. Exclusions and
    corrections follow content within the same commit, so no reader ever sees a val image without them.
    Returns the new version, if anything changed.
    """
    rows = rows.sort_by("id")
    changes = _changes(images, rows)
    changed = changes["id"].to_numpy()
    if not len(changed):
        return None
    positions = images.by_id.positions(changed[changed < images.count]) if images.count else np.empty(0, int)
    retyped = images.schema.types != rows.schema.types[: len(images.schema)]
    edited = rows.filter(pc.less(rows["id"], images.count))

    fragments, start = [], 0
    for fragment in [] if images.stored is None else images.stored.get_fragments():
        end = start + fragment.count_rows()
        if retyped or ((positions >= start) & (positions < end)).any():
            tables.require_intact(images.uri, images.table, [fragment.metadata])
            replaced = _overlaid(conform(fragment.to_table(), rows.schema), edited, rows.schema.names)
            fragments += tables.write(images.uri, _overlaid(replaced, changes, _DERIVED))
        else:
            fragments.append(fragment.metadata)
        start = end
    if len(rows) > len(edited):
        fragments += tables.write(images.uri, _overlaid(rows.slice(len(edited)), changes, _DERIVED))
    return tables.commit(images.uri, fragments, rows.schema, images.stored).version


def edit(images: Images, ids: tables.Ids, **values: object) -> None:
    """Set columns of these images, each to one value or to an array of them."""
    rows = images.by_id.take(ids, images.schema.names)
    for name, value in values.items():
        field = rows.schema.field(name)
        column = value if isinstance(value, pa.Array | pa.ChunkedArray) else pa.repeat(value, len(rows))
        rows = rows.set_column(rows.schema.get_field_index(name), field, column.cast(field.type))
    revise(images, rows)


def mark_near_copies(store: Store, ids: tables.Ids, twins: tables.Ids) -> None:
    """Record that each of `ids` looks like the held-out image at its place in `twins`."""
    edit(Images(store), ids, near_copy_of=pa.array(twins))


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """`rows` in `schema`, with nulls for the columns that they lack."""
    columns = [rows[f.name] if f.name in rows.column_names else pa.nulls(len(rows)) for f in schema]
    return pa.table([column.cast(f.type, safe=False) for column, f in zip(columns, schema, strict=True)], schema=schema)


def _changes(images: Images, rows: pa.Table) -> pa.Table:
    keys = [group_key(g.column) for g in images.store.catalog.all(Grouping) if g.column in rows.column_names]
    tests = [f"{key} IN (SELECT {key} FROM everything WHERE split IN ('val', 'test'))" for key in keys]
    with connect() as db:
        db.register("stored", rows.slice(0, 0) if images.stored is None else images.stored)
        db.register("written", rows)
        grouped, ours = f"({' OR '.join(['false', *tests])}) IS TRUE", ", ".join(["_written", *SCHEMA.names])
        return db.sql(_CHANGES.format(in_held_out_group=grouped, ours=ours)).to_arrow_table()


def _overlaid(rows: pa.Table, newer: pa.Table, names: list[str]) -> pa.Table:
    at = pc.index_in(rows["id"], newer["id"])
    if at.null_count < len(at):
        for name in names:
            field = rows.schema.field(name)
            column = pc.if_else(at.is_valid(), newer[name].cast(field.type).take(at), rows[name])
            rows = rows.set_column(rows.schema.get_field_index(name), field, column)
    return rows
