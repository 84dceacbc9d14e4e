"""The SQL that selects: it says which images are candidates, and where each class's ranking is cut.

It reads `pool` (one iteration of `labels`), and the tables that `candidates.Candidates` makes as the rows stream by.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.store.connection import Connection, array
from nslabels.store.tables import SCAN_ROWS, Ids, ascending
from nslabels.threads import Result, cores, map_ahead


def candidates(source: str, predicate: str | None, weight: str | None) -> str:
    weighed = "" if weight is None else f", (\n    {weight}\n)::FLOAT AS weight"
    return f"""\
-- Of these, the ids in `unselectable` are left out: images that are held out, labelled or copies.
CREATE VIEW candidates AS SELECT id, label_id, conf{weighed} FROM {source} WHERE (
    {predicate or "true"}
);
"""


def quotas(quota: int | Sequence[int] | None, share: float | None, max_repeat: int | None) -> str:
    """Give each class that `share` of its `quota` of samples: one for all, one by label id, or its own count."""
    wanted = "n" if quota is None else str(quota) if isinstance(quota, int) else f"{array(quota)}[label_id + 1]"
    if share:
        wanted = f"ceil({share:.12f} * {wanted})::BIGINT"
    capped = f"least({wanted}, n * {max_repeat})" if max_repeat else wanted
    return f"""
-- Every candidate of a class appears `base` times, and its `extra` most confident once more.
-- `histogram` counts each class's candidates in buckets of rank: the most confident first, then by id.
CREATE TABLE quotas AS
SELECT label_id, n, {capped} AS quota, quota // n AS base, quota % n AS extra
FROM (SELECT label_id, sum(n)::BIGINT AS n FROM histogram GROUP BY ALL);

-- The bucket that holds the last of those extras, and its place there.
CREATE TABLE boundaries AS
SELECT label_id, bucket, (extra - (sum(h.n) OVER (PARTITION BY label_id ORDER BY bucket) - h.n))::BIGINT AS place
FROM histogram h JOIN quotas USING (label_id)
QUALIFY place BETWEEN 1 AND h.n;
"""


CUTS = """
-- Only the candidates in those buckets, `borderline`, need sorting. All up to a class's cut get the extra repeat.
CREATE TABLE cuts AS
SELECT label_id, conf AS last_conf, id AS last_id FROM borderline JOIN boundaries USING (label_id)
QUALIFY row_number() OVER (PARTITION BY label_id ORDER BY conf DESC, id) = place;
"""


_MAX_BUCKETS, _MAX_CELLS = 256, 1 << 18  # for each class, and in all
# Above this many rows, filtering the labels again for each pass costs less than holding the candidates.
_MAX_HELD = 100_000_000

Rows = dict[str, NDArray[Any]]  # id, conf, perhaps weight, and `cell`: the class and the bucket as one number


class Candidates:
    """Reads the view `candidates`, of at most `rows` rows, and defines `histogram`. `ids` is above the highest id."""

    def __init__(self, db: Connection, unselectable: Ids, classes: int, rows: int, ids: int) -> None:
        self._db, self._classes = db, classes
        self._buckets = int(np.clip(_MAX_CELLS // classes, 16, _MAX_BUCKETS))
        self._nowhere = classes * self._buckets  # the cell of the unselectable
        self._barred = np.zeros(ids, bool)
        self._barred[unselectable] = True
        held: Rows = {}
        counts, end, last, self._in_order = np.zeros(self._nowhere + 1, np.int64), 0, -1, True
        for some in self._streamed(lambda some: some, "FROM candidates"):
            np.add.at(counts, some["cell"], 1)
            self._in_order &= some["id"][0] > last and ascending(some["id"])
            start, end, last = end, end + len(some["id"]), some["id"][-1]
            # A few large arrays cost the system far less than many small ones.
            for name, values in some.items() if rows <= _MAX_HELD else ():
                if not start:
                    held[name] = np.empty(rows, values.dtype)
                held[name][start:end] = values
        self._held = _taken(held, slice(end))
        cells = np.flatnonzero(counts[:-1])
        label_ids, buckets = np.divmod(cells, self._buckets)
        db.register("histogram", pa.table({"label_id": label_ids, "bucket": buckets, "n": counts[cells]}))
        self.count = int(counts[:-1].sum())

    def define_borderline(self) -> None:
        """The candidates in the buckets that `boundaries` lists."""
        bordering = np.append(self._against_boundary() == 0, False)
        found = self._each(lambda some: self._batch(some, bordering.take(some["cell"]))) if bordering.any() else ()
        parts = list(map(pa.table, found)) or [self._db.sql("FROM candidates LIMIT 0").to_arrow_table()]
        self._db.register("borderline", pa.concat_tables(parts))

    def selected(self) -> Iterator[pa.RecordBatch]:
        """The candidates that `quotas` and `cuts` keep, with their `repeats`, in id order."""
        against, base = self._against_boundary(), self._by_class("quotas", "base", 0)
        last_conf, last_id = (self._by_class("cuts", name, 0) for name in ("last_conf", "last_id"))
        by_cell = np.append(np.where(against == 0, -1, base.repeat(self._buckets) + (against < 0)), 0)

        def keep(some: Rows) -> pa.RecordBatch:
            repeats = by_cell.take(some["cell"])
            near = np.flatnonzero(repeats < 0)
            ids, conf, label_ids = some["id"][near], some["conf"][near], some["cell"][near] // self._buckets
            tied = (conf == last_conf[label_ids]) & (ids <= last_id[label_ids])
            repeats[near] = base[label_ids] + ((conf > last_conf[label_ids]) | tied)
            return self._batch(some | {"repeats": repeats}, repeats > 0)

        if self._in_order:
            return self._each(keep)
        if not self._held:
            return self._streamed(keep, "FROM candidates ORDER BY id")
        # A join has shuffled whole stretches, which a stable sort is quick to merge.
        order = self._held["id"].argsort(stable=True)
        return self._in_parts(lambda part: keep(_taken(self._held, order[part])))

    def _each(self, work: Callable[[Rows], Result]) -> Iterator[Result]:
        if self._held:
            return self._in_parts(lambda part: work(_taken(self._held, part)))
        return self._streamed(work, "FROM candidates")

    def _in_parts(self, work: Callable[[slice], Result]) -> Iterator[Result]:
        starts = range(0, len(self._held["id"]), SCAN_ROWS)
        return map_ahead(work, (slice(start, start + SCAN_ROWS) for start in starts), min(cores(), 8))

    def _streamed(self, work: Callable[[Rows], Result], query: str) -> Iterator[Result]:
        batches = self._db.sql(query).to_arrow_reader(SCAN_ROWS)
        return map_ahead(lambda batch: work(self._placed(batch)), filter(len, batches), min(cores(), 8))

    def _placed(self, batch: pa.RecordBatch) -> Rows:
        """Half of the buckets share out the ties at 1 by id. The rest are finest near 1, where teachers pile up."""
        some = {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}
        half, doubt = self._buckets // 2, 1 - some["conf"].clip(max=1)
        cells = (np.sqrt(np.sqrt(doubt)) * (half - 0.01) + half).astype(np.int32)
        if (tied := doubt == 0).any():
            np.copyto(cells, some["id"] // (len(self._barred) // half + 1), "unsafe", where=tied)
        cells += some.pop("label_id") * self._buckets
        cells[self._barred.take(some["id"])] = self._nowhere
        return some | {"cell": cells}

    def _batch(self, some: Rows, wanted: NDArray[np.bool_]) -> pa.RecordBatch:
        rows = _taken(some, np.flatnonzero(wanted))
        return pa.record_batch({"label_id": rows.pop("cell") // self._buckets, **rows})

    def _against_boundary(self) -> Ids:
        """For each cell: below 0 if it ranks before its class's boundary, and 0 if it is that."""
        return np.ravel(np.arange(self._buckets) - self._by_class("boundaries", "bucket", -1)[:, None])

    def _by_class(self, table: str, column: str, missing: int) -> NDArray[Any]:
        found = self._db.sql(f"SELECT label_id, {column} FROM {table}").fetchnumpy()
        values = np.full(self._classes, missing, found[column].dtype)
        values[found["label_id"]] = found[column]
        return values


def _taken(rows: Rows, which: slice | Ids) -> Rows:
    return {name: values[which] for name, values in rows.items()}
