"""The rules that turn what sources say, and what people have decided, into each image's split, label and exclusion."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store import decisions, tables
from nslabels.store.class_changes import ClassChanges
from nslabels.store.connection import Connection, define
from nslabels.store.groups import group_key
from nslabels.store.images import Images
from nslabels.store.records import Grouping
from nslabels.store.row_updates import conform

DERIVED = ["split", "true_label", "human_label", "rejected", "corrected_at", "near_copy_of", "excluded", "selectable"]
_INPUTS = ["id", "hash", "_source_split", "_source_label", "_twin", *DERIVED]

# `related` has every row of each content in it. An unread image has no hash, so it shares its content with nothing.
_RULES = """
WITH facts AS MATERIALIZED (
    SELECT r.*, coalesce(hash, if(id IN (SELECT id FROM decided), '#' || id, NULL)) AS content,
           split IS NOT DISTINCT FROM 'gone' AS gone,
           _source_split <> 'unlabeled' AND _source_label IS NOT NULL AS has_label,
           ({grouped}) IS TRUE AS grouped, ({has_group}) AS has_group
    FROM related r
), standing AS MATERIALIZED (
    SELECT d.*, coalesce(d.hash, f.content) AS content FROM decided d LEFT JOIN facts f USING (id)
), corrections AS (
    SELECT content, arg_max_null(label, origin) AS label, arg_max(action, origin) = 'reject' AS rejected,
           arg_max(created, origin) AS created
    FROM standing WHERE action IN ('label', 'reject') GROUP BY content
), placements AS MATERIALIZED (
    -- The images that were named when they were held out or retired.
    SELECT s.content, s.id, if(action = 'retire', 'retired', value) AS place, origin, f.gone,
           if(f.has_label, f.source_label, NULL) AS source_label
    FROM standing s JOIN facts f USING (id) WHERE action IN ('hold-out', 'retire')
), named AS MATERIALIZED (
    SELECT id, arg_max(place, origin) FILTER (place <> 'retired') AS held_in, bool_or(place = 'retired') AS retired
    FROM placements GROUP BY id
), vacancies AS (
    -- When the named files have all gone, as after a rename, a copy takes their place.
    SELECT content, arg_max(place, origin) FILTER (place <> 'retired') AS held_in,
           arg_max(source_label, origin) FILTER (place <> 'retired') AS source_label,
           bool_or(place = 'retired') AS retired
    FROM (FROM placements QUALIFY bool_and(gone) OVER (PARTITION BY content, place)) GROUP BY content
), heirs AS (
    SELECT arg_min(f.id, (NOT f.has_label, f.id)) AS id, any_value(v.held_in) AS held_in,
           any_value(v.source_label) AS source_label, any_value(v.retired) AS retired
    FROM facts f JOIN vacancies v USING (content) LEFT JOIN named n USING (id)
    WHERE NOT f.gone AND n.held_in IS NULL GROUP BY content
), placed AS MATERIALIZED (
    SELECT f.*, c.label AS corrected_label, c.rejected AS new_rejected, c.created AS new_time,
           CASE WHEN gone THEN 'gone'
                WHEN coalesce(n.held_in, h.held_in) IS NOT NULL THEN coalesce(n.held_in, h.held_in)
                WHEN n.retired OR (h.retired AND NOT has_label) THEN 'retired'
                WHEN has_label THEN 'labeled'
                ELSE 'unlabeled' END AS new_split,
           coalesce(c.label, if(has_label, f.source_label, h.source_label)) AS given_label,
           -- A match counts while its twin is held out, unless a person has cleared it.
           if(twin_hash IN (SELECT content FROM standing WHERE action = 'hold-out')
              AND NOT EXISTS (FROM standing s WHERE action = 'not-a-copy' AND s.content = f.content
                                                    AND s.value = f.twin_hash), _twin, NULL) AS twin
    FROM facts f LEFT JOIN corrections c USING (content) LEFT JOIN named n USING (id) LEFT JOIN heirs h USING (id)
), contents AS (
    SELECT content, bool_or(new_split = 'labeled') AS labeled, arg_max(twin, id) AS twin,
           min(id) FILTER (new_split = 'unlabeled') AS first_in_pool,
           -- A renamed file keeps its group until a list gives it another.
           if(bool_or(has_group AND NOT gone), bool_or(grouped AND NOT gone), bool_or(grouped)) AS grouped,
           content IN (SELECT content FROM placements WHERE place <> 'retired') AS held_out,
           content IN (SELECT content FROM placements WHERE place = 'retired') AS retired
    FROM placed WHERE content IS NOT NULL GROUP BY content
), derived AS (
    SELECT p.*, if(new_split IN ('labeled', 'val', 'test'), given_label, source_label) AS shown_label,
           if(list_contains({dropped}, shown_label), NULL, shown_label) AS new_true_label,
           if(list_contains({dropped}, corrected_label), NULL, corrected_label) AS new_human_label,
           if(new_split IN ('labeled', 'unlabeled') AND c.held_out IS NOT TRUE,
              coalesce(c.twin, p.twin), NULL) AS new_twin,
           CASE WHEN new_split IN ('gone', 'retired') THEN NULL
                WHEN new_rejected THEN 'rejected'
                WHEN list_contains({dropped}, given_label) THEN 'dropped'
                WHEN new_split IN ('val', 'test') THEN NULL
                WHEN c.held_out OR (c.labeled AND new_split = 'unlabeled') THEN 'leak'
                WHEN new_twin IS NOT NULL THEN 'near-copy'
                WHEN p.grouped OR c.grouped THEN 'group'
                WHEN new_split = 'labeled' THEN NULL
                WHEN c.retired THEN 'retired'
                WHEN id > first_in_pool THEN 'copy' END AS new_excluded
    FROM placed p LEFT JOIN contents c USING (content)
)
SELECT id, new_split AS split, new_true_label AS true_label, new_human_label AS human_label, new_rejected AS rejected,
       new_time AS corrected_at, new_twin AS near_copy_of, new_excluded AS excluded,
       new_split = 'unlabeled' AND new_excluded IS NULL AS selectable
FROM derived d
WHERE _written OR (d.split, d.true_label, d.human_label, d.rejected, d.corrected_at, d.near_copy_of, d.excluded)
      IS DISTINCT FROM (new_split, new_true_label, new_human_label, new_rejected, new_time, new_twin, new_excluded)
ORDER BY id
"""


class Derivation:
    """This works out the columns `DERIVED` for one revision: the `written` rows and the new batch of `decided` rows.

    It reads only the images that those bear on, so a small revision of a large table is quick.
    """

    def __init__(self, db: Connection, images: Images, written: pa.Table, decided: pa.Table) -> None:
        self._db = db
        self._images = images
        self._written = written
        self._decided = decided
        groupings = images.store.catalog.all(Grouping)
        self._groups = [grouping.column for grouping in groupings if grouping.column in written.column_names]
        self._schema = pa.schema(written.schema.field(name) for name in [*_INPUTS, *self._groups])

    def changes(self, classes: ClassChanges, recheck: tables.Ids, *, held_out_changed: bool) -> pa.Table:
        """Return `id` and the derived columns of the written rows, and of any others for which they have changed."""
        grouped = self._define_held_out_groups()
        seeds = [recheck, self._written["id"].to_numpy(), self._decided["id"].to_numpy()]
        seeds.append(self._of_classes(classes.differing(self._images.log.classes)))
        if held_out_changed and self._images.count:
            seeds.append(self._images.ids("_twin IS NOT NULL"))
        if self._groups and self._images.count and (held_out_changed or len(self._written)):
            seeds.append(self._regrouped(grouped))
        ids = tables.distinct(np.concatenate(seeds))
        related = self._with_copies(ids[ids >= 0])

        twins = self._rows(tables.distinct(related["_twin"].drop_null().to_numpy()))
        subjects = pa.concat_tables([related.select(["id", "hash"]), twins.select(["id", "hash"])])
        decided = decisions.in_force(pa.concat_tables([decisions.about(self._images, subjects), self._decided]))
        decided = decided.set_column(decided.column_names.index("label"), "label", classes.aliased(decided["label"]))
        related = related.append_column("twin_hash", twins["hash"].take(pc.index_in(related["_twin"], twins["id"])))
        related = related.append_column("source_label", classes.aliased(related["_source_label"]))

        self._db.register("related", related)
        self._db.register("decided", decided.drop_columns(["thumbnail"]))
        has_group = " OR ".join(["false", *(f"{group_key(column)} IS NOT NULL" for column in self._groups)])
        dropped = define(self._db, "dropped", classes.dropped)
        return self._db.sql(_RULES.format(grouped=grouped, has_group=has_group, dropped=dropped)).to_arrow_table()

    def _define_held_out_groups(self) -> str:
        """Return the condition that a row is in a held-out group. A group stays so when its files have gone."""
        if not self._groups:
            return "false"
        log = pa.concat_tables([decisions.with_actions(self._images, decisions.HOLD_OUT), self._decided])
        held = tables.distinct(decisions.in_force(log, decisions.HOLD_OUT)["id"].to_numpy())
        self._db.register("held", self._rows(held))
        return " OR ".join(f"{key} IN (SELECT {key} FROM held)" for key in map(group_key, self._groups))

    def _regrouped(self, grouped: str) -> tables.Ids:
        """Return the stored images that may have joined or left a held-out group."""
        stored = self._images.table
        present = [column for column in self._groups if column in stored.schema.names]
        schema = pa.schema(self._schema.field(name) for name in ["id", "excluded", *self._groups])
        batches = stored.to_batches(["id", "excluded", *present])
        widened = (some for batch in batches for some in conform(pa.table(batch), schema).to_batches())
        self._db.register("stored", pa.RecordBatchReader.from_batches(schema, widened))
        query = f"SELECT id FROM stored WHERE (({grouped}) IS TRUE) <> (excluded IS NOT DISTINCT FROM 'group')"
        ids: tables.Ids = self._db.sql(query).to_arrow_table()["id"].to_numpy()
        return ids

    def _of_classes(self, names: list[str]) -> tables.Ids:
        """Return the images that a source or a person has given one of these names."""
        if not names or not self._images.count:
            return np.empty(0, np.int64)
        stored = self._images.table
        by_source = tables.take(stored, tables.positions_of(stored, {"_source_label": pa.array(names)}), ["id"])
        by_people = decisions.read(self._images, {"label": pa.array(names)})
        return np.concatenate([by_source["id"].to_numpy(), by_people["id"].to_numpy()])

    def _with_copies(self, ids: tables.Ids) -> pa.Table:
        """Return the rows of these images and of all that share their content."""
        rows = self._rows(ids)
        hashes = rows["hash"].drop_null().unique()
        copies = np.setdiff1d(self._images.with_hashes(hashes), ids, assume_unique=True)
        return pa.concat_tables([rows, self._rows(copies)])

    def _rows(self, ids: tables.Ids) -> pa.Table:
        """Return the rules' inputs for these distinct ids, as written in this revision or else as stored."""
        all_written = self._written["id"].to_numpy()
        written = self._written.select(self._schema.names).filter(np.isin(all_written, ids, assume_unique=True))
        parts = [written.append_column("_written", pa.repeat(True, len(written)))]
        others = ids[~np.isin(ids, all_written, assume_unique=True)]
        if len(others):
            columns = [name for name in self._schema.names if name in self._images.table.schema.names]
            stored = conform(self._images.by_id.take(others, columns), self._schema)
            parts.append(stored.append_column("_written", pa.repeat(False, len(stored))))
        return pa.concat_tables(parts)
