"""The passes over every candidate: counting them by rank, and giving each its repeats.

DuckDB filters the rows and decides on the cuts. Indexing arrays does the rest in a fifth of the time that its joins
would take, and keeps the rows in order.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.relations.session import Connection
from nslabels.store.tables import SCAN_ROWS, Ids, ascending
from nslabels.threads import Result, cores, map_ahead

_MOST_BUCKETS, _MOST_CELLS = 256, 1 << 16  # for each class, and in all
# Above this many rows, filtering the labels again for each pass costs less than holding the candidates.
_MOST_HELD = 100_000_000


class _Part(NamedTuple):
    rows: pa.RecordBatch
    cells: NDArray[np.int32]  # each row's class and bucket, as one number

    def column(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self.rows[name].to_numpy()
        return values


class Candidates:
    """Reads the view `candidates`, of at most `rows` rows, and defines `histogram`. `ids` is above the highest id."""

    def __init__(self, db: Connection, unselectable: Ids, classes: int, rows: int, ids: int) -> None:
        self._db, self._classes = db, classes
        self._buckets = int(np.clip(_MOST_CELLS // classes, 16, _MOST_BUCKETS))
        self._nowhere = classes * self._buckets  # the cell of the unselectable
        self._barred = np.zeros(ids, bool)
        self._barred[unselectable] = True
        self._held: list[_Part] | None = None
        held, counts, last, self._in_order = [], np.zeros(self._nowhere + 1, np.int64), -1, True
        for part, some, ordered in self._each(self._count):
            counts += some
            self._in_order &= ordered and part.column("id")[0] > last
            last = part.column("id")[-1]
            held += [part] * (rows <= _MOST_HELD)
        self._held = held or None
        cells = np.flatnonzero(counts[:-1])
        label_ids, buckets = np.divmod(cells, self._buckets)
        db.register("histogram", pa.table({"label_id": label_ids, "bucket": buckets, "n": counts[cells]}))
        self.count = int(counts[:-1].sum())

    def define_borderline(self) -> None:
        """The candidates in the buckets that `boundaries` lists."""
        bordering = np.append(self._against_boundary() == 0, False)
        found = list(self._each(lambda part: part.rows.filter(bordering[part.cells]))) if bordering.any() else []
        empty = self._db.sql("FROM candidates LIMIT 0").to_arrow_table()
        self._db.register("borderline", pa.Table.from_batches(found) if found else empty)

    def selected(self) -> Iterator[pa.RecordBatch]:
        """The candidates that `quotas` and `cuts` keep, with their `repeats`, in id order."""
        against, base = self._against_boundary(), self._by_class("quotas", "base", 0)
        last_conf, last_id = (self._by_class("cuts", name, 0) for name in ("last_conf", "last_id"))
        usual = np.append(base.repeat(self._buckets) + (against < 0), 0)
        bordering = np.append(against == 0, False)

        def keep(part: _Part) -> pa.RecordBatch:
            repeats, near = usual.take(part.cells), np.flatnonzero(bordering.take(part.cells))
            ids, label_ids, conf = (part.column(name)[near] for name in ("id", "label_id", "conf"))
            repeats[near] += (conf > last_conf[label_ids]) | (conf == last_conf[label_ids]) & (
                ids <= last_id[label_ids]
            )
            return part.rows.append_column("repeats", pa.array(repeats)).filter(repeats > 0)

        if self._in_order:
            return self._each(keep)
        if self._held:
            self._db.register("_held", pa.Table.from_batches([part.rows for part in self._held]))
        return self._each(keep, f"FROM {'_held' if self._held else 'candidates'} ORDER BY id")

    def _each(self, work: Callable[[_Part], Result], query: str | None = None) -> Iterator[Result]:
        if self._held and query is None:
            return map_ahead(work, self._held, cores())
        batches: Iterable[pa.RecordBatch] = self._db.sql(query or "FROM candidates").to_arrow_reader(SCAN_ROWS)
        return map_ahead(lambda rows: work(self._placed(rows)), filter(len, batches), min(cores(), 8))

    def _placed(self, rows: pa.RecordBatch) -> _Part:
        """Half of the buckets share out the ties at 1 by id. The rest are finest near 1, where teachers pile up."""
        ids, label_ids, conf = (rows[name].to_numpy() for name in ("id", "label_id", "conf"))
        half, doubt = self._buckets // 2, 1 - conf.clip(max=1)
        cells = (np.sqrt(np.sqrt(doubt)) * (half - 0.01) + half).astype(np.int32)
        if (tied := doubt == 0).any():
            np.copyto(cells, ids // (len(self._barred) // half + 1), "unsafe", where=tied)
        cells += label_ids * self._buckets
        cells[self._barred.take(ids)] = self._nowhere
        return _Part(rows, cells)

    def _count(self, part: _Part) -> tuple[_Part, Ids, bool]:
        return part, np.bincount(part.cells, minlength=self._nowhere + 1), ascending(part.column("id"))

    def _against_boundary(self) -> Ids:
        """For each cell: below 0 if it ranks before its class's boundary, and 0 if it is that."""
        return np.ravel(np.arange(self._buckets) - self._by_class("boundaries", "bucket", -1)[:, None])

    def _by_class(self, table: str, column: str, missing: int) -> NDArray[Any]:
        found = self._db.sql(f"SELECT label_id, {column} FROM {table}").fetchnumpy()
        values = np.full(self._classes, missing, found[column].dtype)
        values[found["label_id"]] = found[column]
        return values
