"""Lance, as the store uses it: write fragments, then publish them in one compare-and-swap commit."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, write_fragments
from numpy.typing import NDArray

from nslabels.errors import NslabelsError

Ids = NDArray[np.int64]
Table = lance.LanceDataset
FRAGMENT_ROWS = 1 << 20
_MOST_SMALL_FRAGMENTS = 16


class Conflict(NslabelsError):
    """Another writer changed the table after we read it."""


def find(uri: str) -> Table | None:
    """The newest version of a table, if there is one."""
    try:
        return lance.dataset(uri)
    except ValueError as error:
        if "was not found" in str(error):
            return None
        raise


def write(uri: str, rows: pa.Table | pa.RecordBatchReader) -> list[FragmentMetadata]:
    """Write data files that no reader sees until they are committed."""
    return write_fragments(rows, uri, mode="overwrite", max_rows_per_file=FRAGMENT_ROWS, data_storage_version="2.2")


def commit(uri: str, fragments: Iterable[FragmentMetadata], schema: pa.Schema, base: Table | None) -> Table:
    """Make `fragments`, in this order, the whole table, provided that it is still at `base`."""
    version = base.version if base is not None else 0
    try:
        operation = lance.LanceOperation.Overwrite(schema, list(fragments))
        return Table.commit(uri, operation, read_version=version, max_retries=0)
    except (OSError, CommitConflictError) as error:
        newest = find(uri)
        if newest is None or newest.version == version:
            raise
        raise Conflict(f"Another command changed {uri} meanwhile. Run this one again when that has ended.") from error


def replace(uri: str, rows: pa.Table | pa.RecordBatchReader, base: Table | None) -> Table:
    return commit(uri, write(uri, rows), rows.schema, base)


def append(uri: str, rows: pa.Table, base: Table | None, *, merge: bool = True) -> Table:
    """Add rows at the end. A long tail of small fragments is merged with them, since it slows every read."""
    kept = base.get_fragments() if base is not None else []
    tail = 0
    while merge and tail < len(kept) and kept[-1 - tail].physical_rows < FRAGMENT_ROWS // _MOST_SMALL_FRAGMENTS:
        tail += 1
    if tail >= _MOST_SMALL_FRAGMENTS:
        rows = pa.concat_tables([*(fragment.to_table() for fragment in kept[-tail:]), rows])
        kept = kept[:-tail]
    return commit(uri, [*(fragment.metadata for fragment in kept), *write(uri, rows)], rows.schema, base)


def pin(table: Table) -> int:
    """Tag this version, so that LanceDB's clean-up of old versions keeps it."""
    with suppress(ValueError):  # it is tagged already
        table.tags.create(f"pinned-{table.version}", table.version)
    return table.version


def ids(table: Table, where: str | None = None) -> Ids:
    return np.sort(table.to_table(columns=["id"], filter=where)["id"].to_numpy())


def list_column(matrix: NDArray[Any]) -> pa.ListArray:
    """One list for each row of `matrix`."""
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), matrix.ravel())


def matrix(column: pa.ChunkedArray | pa.Array) -> NDArray[Any]:
    """The inverse of `list_column`, for a column that is not empty."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values: NDArray[Any] = lists.flatten().to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(len(lists), -1)


class ById:
    """Random access by id, whatever order a compaction has left the rows in.

    Ids come in long consecutive runs, so only each run's start is held. Safe to share between threads.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        runs, offset = [np.empty((3, 0), np.int64)], 0
        for batch in table.to_batches(columns=["id"], batch_size=FRAGMENT_ROWS, scan_in_order=True):
            found = batch["id"].to_numpy()
            starts = np.flatnonzero(np.diff(found, prepend=-2) != 1)
            runs.append(np.stack([found[starts], starts + offset, np.diff(starts, append=len(found))]))
            offset += len(found)
        joined = np.concatenate(runs, axis=1)
        self._first, self._offset, self._length = joined[:, np.argsort(joined[0])]

    def positions(self, wanted: Ids) -> Ids:
        """The row of each id, or -1."""
        if not len(self._first):
            return np.full(len(wanted), -1)
        run = np.searchsorted(self._first, wanted, side="right") - 1
        within = wanted - self._first[run]
        return np.where((run >= 0) & (within < self._length[run]), self._offset[run] + within, -1)

    def take(self, wanted: Ids, columns: Sequence[str]) -> pa.Table:
        """One row for each id, in the order asked; all null for an id that the table lacks."""
        positions = self.positions(wanted)
        distinct = np.unique(positions[positions >= 0])
        rows = self.table.take(pa.array(distinct), columns=list(columns))
        return rows.take(pa.array(np.searchsorted(distinct, positions), mask=positions < 0))
