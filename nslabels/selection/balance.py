"""Class balancing: each class's most confident candidates, repeated if it has too few, without sorting the pool.

Candidates are counted in a histogram of rank for each class. Only the bucket in which a class's quota ends is sorted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.selection.script import Script
from nslabels.store.connection import Connection, Relation, array, register
from nslabels.store.tables import SCAN_ROWS, Ids, ascending
from nslabels.threads import cores, map_ahead

_MIN_BUCKETS = 16  # for each class
_MAX_BUCKETS = 256
_MAX_CELLS = 1 << 18  # classes times buckets
# Above this many rows, filtering the labels again for each pass costs less than holding the candidates.
_MAX_HELD = 100_000_000
_MAX_THREADS = 8

Rows = dict[str, NDArray[Any]]  # id, conf, perhaps weight, and `cell`: the class and the bucket as one number


@dataclass(frozen=True)
class Cuts:
    """Where each class's ranking is cut. Every array is indexed by label id."""

    candidates: Ids
    samples: Ids  # the quota, after any cap on repeats
    base: Ids  # how often every candidate appears. Those up to the cut appear once more
    bucket: Ids  # that holds the cut, or -1 if no candidate gets the extra repeat
    last_conf: NDArray[np.float32]  # of the last candidate before the cut
    last_id: Ids


def find_cuts(
    script: Script,
    candidates: "Candidates",
    quota: int | Sequence[int] | None,
    share: float | None,
    max_repeat: int | None,
) -> Cuts:
    """Give each class that `share` of its `quota`: one number for all, one for each label id, or its own count."""
    db = script.db
    wanted = "n" if quota is None else str(quota) if isinstance(quota, int) else f"{array(quota)}[label_id + 1]"
    if share:
        wanted = f"ceil({share:.12f} * {wanted})::BIGINT"
    if max_repeat:
        wanted = f"least({wanted}, n * {max_repeat})"

    def by_class(relation: Relation, column: str, missing: int = 0) -> NDArray[Any]:
        rows = db.sql(f"SELECT label_id, {column} FROM {relation}").fetchnumpy()
        values = np.full(candidates.classes, missing, rows[column].dtype)
        values[rows["label_id"]] = rows[column]
        return values

    histogram = register(db, "histogram", candidates.histogram)
    quotas = script.table(
        "quotas",
        "Every candidate of a class appears `base` times, and its `extra` most confident once more.\n"
        f"`{histogram}` counts each class's candidates in buckets of rank: the most confident first, then by id.",
        f"""
SELECT label_id, n, {wanted} AS quota, quota // n AS base, quota % n AS extra
FROM (SELECT label_id, sum(n)::BIGINT AS n FROM {histogram} GROUP BY ALL)""",
    )
    boundaries = script.table(
        "boundaries",
        "The bucket that holds the last of those extras, and its place there.",
        f"""
SELECT label_id, bucket, (extra - (sum(h.n) OVER (PARTITION BY label_id ORDER BY bucket) - h.n))::BIGINT AS place
FROM {histogram} h JOIN {quotas} USING (label_id)
QUALIFY place BETWEEN 1 AND h.n""",
    )
    bucket = by_class(boundaries, "bucket", -1)
    borderline = register(db, "borderline", candidates.in_buckets(bucket))
    cuts = script.table(
        "cuts",
        f"Only the candidates in those buckets, `{borderline}`, are sorted. All up to the cut get the extra repeat.",
        f"""
SELECT label_id, conf AS last_conf, id AS last_id FROM {borderline} JOIN {boundaries} USING (label_id)
QUALIFY row_number() OVER (PARTITION BY label_id ORDER BY conf DESC, id) = place""",
    )
    return Cuts(
        candidates=by_class(quotas, "n"),
        samples=by_class(quotas, "quota"),
        base=by_class(quotas, "base"),
        bucket=bucket,
        last_conf=by_class(cuts, "last_conf"),
        last_id=by_class(cuts, "last_id"),
    )


class Candidates:
    """The rows of `source` that are not `unselectable`, each in a bucket of its class's ranking.

    `source` has at most `max_rows` rows, and its ids are below `id_limit`. Call `scan` before anything else.
    """

    def __init__(
        self, db: Connection, source: Relation, unselectable: Ids, *, classes: int, max_rows: int, id_limit: int
    ) -> None:
        self.classes = classes
        self._db = db
        self._source = source
        self._max_rows = max_rows
        self._buckets = int(np.clip(_MAX_CELLS // classes, _MIN_BUCKETS, _MAX_BUCKETS))
        self._unselectable = np.zeros(id_limit, bool)
        self._unselectable[unselectable] = True
        # Unselectable rows go to one more cell at the end, which costs less than filtering them out.
        self._counts = np.zeros(classes * self._buckets + 1, np.int64)
        self._held: Rows = {}
        self._in_id_order = True

    def scan(self) -> None:
        """Count the candidates, and hold them in memory unless there may be too many."""
        held: Rows = {}
        end = 0
        last_id = -1
        for rows in self._stream(lambda rows: rows):
            np.add.at(self._counts, rows["cell"], 1)
            self._in_id_order &= rows["id"][0] > last_id and ascending(rows["id"])
            last_id = rows["id"][-1]
            start = end
            end += len(rows["id"])
            if self._max_rows <= _MAX_HELD:
                # A few large arrays cost the system far less than many small ones.
                held = held or {name: np.empty(self._max_rows, values.dtype) for name, values in rows.items()}
                for name, values in rows.items():
                    held[name][start:end] = values
        self._held = _take(held, slice(end))

    @property
    def count(self) -> int:
        return int(self._counts[:-1].sum())

    @property
    def histogram(self) -> pa.Table:
        """The `label_id`, `bucket` and count `n` of each bucket that is not empty."""
        cells = np.flatnonzero(self._counts[:-1])
        label_ids, buckets = np.divmod(cells, self._buckets)
        return pa.table({"label_id": label_ids, "bucket": buckets, "n": self._counts[cells]})

    def in_buckets(self, bucket: Ids) -> pa.Table:
        """Return the candidates in one bucket of each class, or in none where `bucket` is -1."""
        wanted = np.append(self._offsets_from(bucket) == 0, False)
        if not wanted.any():
            return self._db.sql(f"FROM {self._source} LIMIT 0").to_arrow_table()
        return pa.Table.from_batches(self._map(lambda rows: self._batch(rows, wanted.take(rows["cell"]))))

    def selected(self, cuts: Cuts) -> Iterator[pa.RecordBatch]:
        """Return the candidates that `cuts` keeps, with their `repeats`, in id order."""
        offsets = self._offsets_from(cuts.bucket)
        # A cell's rows all have the same repeats, except in the cell that holds the cut, which is marked -1.
        repeats_by_cell = np.where(offsets == 0, -1, cuts.base.repeat(self._buckets) + (offsets < 0))
        repeats_by_cell = np.append(repeats_by_cell, 0)

        def keep(rows: Rows) -> pa.RecordBatch:
            repeats = repeats_by_cell.take(rows["cell"])
            undecided = np.flatnonzero(repeats < 0)
            conf = rows["conf"][undecided]
            label_ids = rows["cell"][undecided] // self._buckets
            last_conf = cuts.last_conf[label_ids]
            wins_tie = (conf == last_conf) & (rows["id"][undecided] <= cuts.last_id[label_ids])
            repeats[undecided] = cuts.base[label_ids] + ((conf > last_conf) | wins_tie)
            return self._batch(rows | {"repeats": repeats}, repeats > 0)

        if self._in_id_order:
            return self._map(keep)
        if not self._held:
            return self._stream(keep, "ORDER BY id")
        # A join has shuffled whole stretches, which a stable sort is quick to merge.
        order = self._held["id"].argsort(stable=True)
        return self._map_slices(lambda part: keep(_take(self._held, order[part])))

    def _map[Result](self, work: Callable[[Rows], Result]) -> Iterator[Result]:
        if self._held:
            return self._map_slices(lambda part: work(_take(self._held, part)))
        return self._stream(work)

    def _map_slices[Result](self, work: Callable[[slice], Result]) -> Iterator[Result]:
        parts = (slice(start, start + SCAN_ROWS) for start in range(0, len(self._held["id"]), SCAN_ROWS))
        return map_ahead(work, parts, min(cores(), _MAX_THREADS))

    def _stream[Result](self, work: Callable[[Rows], Result], order: str = "") -> Iterator[Result]:
        batches = self._db.sql(f"FROM {self._source} {order}").to_arrow_reader(SCAN_ROWS)
        return map_ahead(lambda batch: work(self._with_cells(batch)), filter(len, batches), min(cores(), _MAX_THREADS))

    def _with_cells(self, batch: pa.RecordBatch) -> Rows:
        """Return a batch's columns, with `cell` in place of `label_id`. Cells rise as a class's rank falls."""
        rows = {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}
        half = self._buckets // 2
        doubt = 1 - rows["conf"].clip(max=1)
        # The upper half of the buckets go by the fourth root, which is finest near conf 1, where teachers pile up.
        # Taking 0.01 off keeps conf 0 inside the last bucket.
        cells = (np.sqrt(np.sqrt(doubt)) * (half - 0.01) + half).astype(np.int32)
        # The lower half share out the ties at exactly 1, by id.
        if (tied := doubt == 0).any():
            ids_in_bucket = len(self._unselectable) // half + 1
            np.copyto(cells, rows["id"] // ids_in_bucket, "unsafe", where=tied)
        cells += rows.pop("label_id") * self._buckets
        cells[self._unselectable.take(rows["id"])] = len(self._counts) - 1
        return rows | {"cell": cells}

    def _batch(self, rows: Rows, wanted: NDArray[np.bool_]) -> pa.RecordBatch:
        kept = _take(rows, np.flatnonzero(wanted))
        return pa.record_batch({"label_id": kept.pop("cell") // self._buckets, **kept})

    def _offsets_from(self, bucket: Ids) -> Ids:
        """Return how many buckets each cell lies after its class's `bucket`."""
        return np.ravel(np.arange(self._buckets) - bucket[:, None])


def _take(rows: Rows, which: slice | Ids) -> Rows:
    return {name: values[which] for name, values in rows.items()}
