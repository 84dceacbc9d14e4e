"""Lance, as the store uses it: write fragments, then publish them in one compare-and-swap commit.

Lance neither syncs nor checksums what it writes, so both happen here.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, write_fragments
from numpy.typing import NDArray

from nslabels import fs
from nslabels.errors import NslabelsError, first_line
from nslabels.store import inventory

Ids = NDArray[np.int64]
Table = lance.LanceDataset
FRAGMENT_ROWS = 1 << 20
SCAN_ROWS = 1 << 17  # in a batch: Lance's default makes a scan of narrow columns up to four times slower
_SCAN_VALUES = 1 << 20
_MAX_SMALL_FRAGMENTS = 16
_DENSE = 16  # rows are read as a range if one in this many is wanted
_DIGESTS = b"nslabels.files"


class Conflict(NslabelsError):
    """Another writer changed the table after we read it."""


def find(uri: str, version: int | None = None, width: int = 1) -> Table | None:
    """A version of a table, by default the newest, if there is one. `width` is the length of its rows' lists."""
    scan: Any = {"batch_size": min(SCAN_ROWS, _SCAN_VALUES // width)}
    try:
        return lance.dataset(uri, version, storage_options=fs.lance_options(uri), default_scan_options=scan)
    except (ValueError, OSError) as error:
        if "was not found" in str(error):
            return None
        # A power cut can empty the file of a commit that was never reported done. The newest sorts first.
        newest = min(Path(uri, "_versions").glob("*.manifest"), default=None)
        if version or newest is None or newest.stat().st_size:
            raise NslabelsError(f"Can't open {uri}: {first_line(error)}") from None
        newest.unlink(missing_ok=True)
        return find(uri, None, width)


def get(uri: str, version: int | None = None, width: int = 1) -> Table:
    """A table that the catalogue says is there."""
    table = find(uri, version, width)
    if table is None:
        raise NslabelsError(f"{uri} is missing. Restore it; `nslabels verify` lists all that is damaged.")
    return table


def write(uri: str, rows: pa.Table | pa.RecordBatchReader) -> list[FragmentMetadata]:
    """Write data files that no reader sees until they are committed."""
    fragments: list[FragmentMetadata] = write_fragments(
        rows,
        uri,
        mode="overwrite",
        max_rows_per_file=FRAGMENT_ROWS,
        data_storage_version="2.2",
        storage_options=fs.lance_options(uri),
    )
    if fragments:
        fs.sync(*(f"{uri}/data/{name}" for name in _files(fragments)), f"{uri}/data")
    return fragments


def commit(uri: str, fragments: Iterable[FragmentMetadata], schema: pa.Schema, base: Table | None) -> Table:
    """Make `fragments`, in this order, the whole table, provided that it is still at `base`."""
    fragments, version = list(fragments), base.version if base is not None else 0
    known = digests(base) if base is not None else {}
    sums = {name: known[name] if name in known else fs.digest(f"{uri}/data/{name}") for name in _files(fragments)}
    schema = schema.with_metadata((schema.metadata or {}) | {_DIGESTS: json.dumps(sums)})
    conflict = Conflict(f"Another command changed {uri} meanwhile. Run this one again when that has ended.")
    # Lance only tries to create the next version's file, which a clean-up of old versions may have removed.
    if base is not None and base.latest_version != version:
        raise conflict
    try:
        operation = lance.LanceOperation.Overwrite(schema, fragments)
        options = fs.lance_options(uri)
        table = Table.commit(uri, operation, read_version=version, max_retries=0, storage_options=options)
    except (OSError, CommitConflictError) as error:
        newest = find(uri)
        if newest is None or newest.version == version:
            raise
        raise conflict from error
    fs.sync(f"{uri}/_versions/{2**64 - 1 - table.version:020}.manifest", f"{uri}/_versions")
    if base is None:
        fs.sync(uri, os.path.dirname(uri) or ".")
        inventory.note_table(uri)
    return table


def digests(table: Table) -> dict[str, str | None]:
    """Each data file's digest as it was committed. None for a file that something else wrote."""
    recorded = json.loads((table.schema.metadata or {}).get(_DIGESTS, "{}"))
    return {name: recorded.get(name) for name in _files(fragment.metadata for fragment in table.get_fragments())}


def _files(fragments: Iterable[FragmentMetadata]) -> list[str]:
    return [file.path for fragment in fragments for file in fragment.files]


def replace(uri: str, rows: pa.Table | pa.RecordBatchReader, base: Table | None) -> Table:
    return commit(uri, write(uri, rows), rows.schema, base)


def append(uri: str, rows: pa.Table, base: Table | None, *, merge: bool = True) -> Table:
    return extend(uri, write(uri, rows), rows.schema, base, merge=merge)


def extend(
    uri: str, fragments: list[FragmentMetadata], schema: pa.Schema, base: Table | None, *, merge: bool = True
) -> Table:
    """Commit written fragments at the end. A long tail of small ones is merged first, since it slows every read."""
    old = base.get_fragments() if base is not None else []
    tail = 0
    while merge and tail < len(old) and old[-1 - tail].physical_rows < FRAGMENT_ROWS // _MAX_SMALL_FRAGMENTS:
        tail += 1
    kept = [fragment.metadata for fragment in old]
    if tail >= _MAX_SMALL_FRAGMENTS:
        assert base is not None
        require_intact(uri, base, kept[-tail:])
        kept[-tail:] = write(uri, pa.concat_tables(fragment.to_table() for fragment in old[-tail:]))
    return commit(uri, kept + fragments, schema, base)


def require_intact(uri: str, table: Table, fragments: list[FragmentMetadata]) -> None:
    """Call before rewriting fragments, which would give damaged rows a new, matching digest."""
    recorded = digests(table)
    for name in _files(fragments):
        if recorded[name] not in (None, fs.digest(f"{uri}/data/{name}")):
            raise NslabelsError(f"{uri}/data/{name} is damaged. Restore it; `nslabels verify` lists all that is.")


def pin(table: Table) -> int:
    """Tag this version, so that a clean-up of old versions keeps it."""
    tag = f"pinned-{table.version}"
    if tag not in table.tags.list():
        with suppress(ValueError):  # another writer has just tagged it
            table.tags.create(tag, table.version)
        uri = table.uri
        fs.sync(f"{uri}/_refs/tags/{tag}.json", f"{uri}/_refs/tags", f"{uri}/_refs", uri)
    return table.version


def ids(table: Table, where: str | None = None) -> Ids:
    found: Ids = table.to_table(columns=["id"], filter=where, batch_size=SCAN_ROWS)["id"].to_numpy()
    return found if ascending(found) else np.sort(found)


def arrays(table: Table, columns: list[str]) -> list[NDArray[Any]]:
    """Whole columns of numbers, in half the memory that going through one Arrow table takes."""
    empty = table.schema.empty_table()
    whole, start = [np.empty(table.count_rows(), empty[name].to_numpy().dtype) for name in columns], 0
    for batch in table.to_batches(columns, scan_in_order=True):
        for values, column in zip(whole, batch.columns, strict=True):
            values[start : start + len(batch)] = column.to_numpy()
        start += len(batch)
    return whole


def ascending(values: Ids) -> bool:
    return bool((values[1:] > values[:-1]).all())


def distinct(values: Ids) -> Ids:
    """`np.unique`, which hashes, is fifty times slower on a million ids."""
    ordered = values if ascending(values) else np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def list_column(matrix: NDArray[Any]) -> pa.ListArray:
    """One list for each row of `matrix`."""
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), matrix.ravel())


def matrix(column: pa.ChunkedArray | pa.Array) -> NDArray[Any]:
    """The inverse of `list_column`, for a column that is not empty."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values: NDArray[Any] = lists.flatten().to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(len(lists), -1)


def take(table: Table, positions: Ids, columns: Sequence[str]) -> pa.Table:
    """The rows at these positions, in the order asked; all null for a position of -1."""
    found, schema = distinct(positions[positions >= 0]), table.schema
    # Reading a range is many times faster for each row, but the rows between must be narrow.
    narrow = all(pa.types.is_primitive(kind := schema.field(name).type) or kind == pa.string() for name in columns)
    if len(found) and (span := int(found[-1] - found[0]) + 1) <= len(found) * (_DENSE if narrow else 1):
        rows, places = table.to_table(list(columns), offset=int(found[0]), limit=span), positions - found[0]
    else:
        rows, places = table.take(pa.array(found), columns=list(columns)), np.searchsorted(found, positions)
    if len(rows) == len(found) == len(positions) and ascending(positions):
        return rows
    return rows.take(pa.array(places, mask=positions < 0))


class ById:
    """Random access by id, whatever order a compaction has left the rows in.

    Ids come in long consecutive runs, so only each run's start is held. Safe to share between threads.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        runs, offset = [np.empty((3, 0), np.int64)], 0
        for batch in table.to_batches(columns=["id"], batch_size=SCAN_ROWS, scan_in_order=True):
            found = batch["id"].to_numpy()
            whole = found[-1] - found[0] == len(found) - 1 and ascending(found)
            starts = np.zeros(1, int) if whole else np.flatnonzero(np.diff(found, prepend=-2) != 1)
            runs.append(np.stack([found[starts], starts + offset, np.diff(starts, append=len(found))]))
            offset += len(found)
        joined = np.concatenate(runs, axis=1)
        self._first, self._offset, self._length = joined[:, np.argsort(joined[0])]

    @property
    def distinct(self) -> bool:
        return bool((self._first[1:] >= (self._first + self._length)[:-1]).all())

    def positions(self, wanted: Ids) -> Ids:
        """The row of each id, or -1."""
        if not len(self._first):
            return np.full(len(wanted), -1)
        run = np.searchsorted(self._first, wanted, side="right") - 1
        within = wanted - self._first[run]
        return np.where((run >= 0) & (within < self._length[run]), self._offset[run] + within, -1)

    def take(self, wanted: Ids, columns: Sequence[str]) -> pa.Table:
        """One row for each id, in the order asked; all null for an id that the table lacks."""
        return take(self.table, self.positions(wanted), columns)
