"""Changing the `images` table: new rows, edits and the exclusions that follow from them, in one commit."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store import tables
from nslabels.store.images import Images

EDIT = pa.schema({"id": pa.int64(), "split": pa.string(), "true_label": pa.string()})
_MUTABLE = ["split", "true_label", "excluded", "selectable"]

# The new state of every image that shares its content with one added or edited, where that state differs.
_CHANGES = """
WITH touched AS (
    SELECT hash FROM added UNION SELECT hash FROM stored SEMI JOIN edits USING (id)
), related AS (
    SELECT id, hash, excluded AS was, e.id IS NOT NULL AS written,
           coalesce(e.split, s.split) AS split, if(e.id IS NULL, s.true_label, e.true_label) AS true_label
    FROM (FROM stored SEMI JOIN touched USING (hash)) s LEFT JOIN edits e USING (id)
    UNION ALL SELECT id, hash, NULL, true, split, true_label FROM added
), contents AS (
    SELECT hash, bool_or(split IN ('val', 'test')) AS held_out, bool_or(split = 'labeled') AS labeled,
           min(id) FILTER (split = 'unlabeled') AS first_in_pool
    FROM related GROUP BY hash
)
SELECT id, split, true_label,
       CASE WHEN split = 'labeled' AND held_out THEN 'leak'
            WHEN split = 'unlabeled' AND (held_out OR labeled) THEN 'leak'
            WHEN split = 'unlabeled' AND id > first_in_pool THEN 'copy' END AS excluded,
       split = 'unlabeled' AND excluded IS NULL AS selectable
FROM related JOIN contents USING (hash)
WHERE written OR excluded IS DISTINCT FROM was
ORDER BY id
"""


def revise(images: Images, db: duckdb.DuckDBPyConnection, added: pa.Table, edits: pa.Table) -> None:
    """Commit `added`, whose schema is the table's with any new metadata after it, and `edits` (see `EDIT`).

    Exclusions are part of the same commit, so no reader ever sees a val image without them.
    """
    db.register("stored", added.slice(0, 0) if images.stored is None else images.stored)
    db.register("added", added)
    db.register("edits", edits)
    changes = db.sql(_CHANGES).to_arrow_table()
    changed_ids = changes["id"].to_numpy()
    rows = images.by_id.positions(changed_ids[changed_ids < images.count]) if images.count else np.empty(0, int)

    fragments, start = [], 0
    for fragment in [] if images.stored is None else images.stored.get_fragments():
        end = start + fragment.count_rows()
        if ((rows >= start) & (rows < end)).any():
            fragments += tables.write(images.uri, _apply(fragment.to_table(), changes))
        else:
            fragments.append(fragment.metadata)
        start = end
    if len(added):
        fragments += tables.write(images.uri, _apply(added, changes))
    tables.commit(images.uri, fragments, added.schema, images.stored)


def _apply(rows: pa.Table, changes: pa.Table) -> pa.Table:
    at = pc.index_in(rows["id"], changes["id"])
    for name in _MUTABLE:
        column = pc.if_else(at.is_valid(), changes[name].take(at), rows[name])
        rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows
