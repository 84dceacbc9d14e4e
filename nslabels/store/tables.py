"""Lance, as the store uses it: write fragments, then publish them in one compare-and-swap commit.

Lance neither syncs nor checksums what it writes, so both happen here.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, LanceFragment, write_fragments
from lance.schema import LanceSchema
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
_TINY_FRAGMENT = 128  # rows
_LAST_VERSION = 2**64 - 1  # Lance names a version's file by how far it is below this
_MAX_SIEVED = 1024  # values: with more, a hash table is faster
_DENSE = 16  # rows are read as a range if one in this many is wanted
_DIGESTS = b"nslabels.files"


class Conflict(NslabelsError):
    """Another writer changed the table after we read it."""


def find(uri: str, version: int | None = None, width: int = 1) -> Table | None:
    """Open a version of a table, by default the newest, if there is one. `width` is the length of its rows' lists."""
    scan: Any = {"batch_size": min(SCAN_ROWS, _SCAN_VALUES // width)}
    try:
        return lance.dataset(uri, version, storage_options=fs.lance_options(uri), default_scan_options=scan)
    except (ValueError, OSError) as error:
        if "was not found" in str(error):
            return None
        empty = None if version else _empty_commit(uri)
        if empty is None:
            raise NslabelsError(f"Can't open {uri}: {first_line(error)}") from None
        before = _LAST_VERSION - int(empty.stem) - 1
        return find(uri, before, width) if before else None


def _empty_commit(uri: str) -> Path | None:
    """Return the newest version's file if it is empty, as a power cut can leave a commit that was never reported."""
    newest = min(Path(uri, "_versions").glob("*.manifest"), default=None)  # they are named to sort newest first
    return newest if newest is not None and not newest.stat().st_size else None


def drop_empty_commit(uri: str) -> None:
    """Remove what a power cut left of a commit. Readers pass over it, but Lance can't list or add versions past it."""
    if not fs.is_remote(uri) and (empty := _empty_commit(uri)):
        empty.unlink(missing_ok=True)


def get(uri: str, version: int | None = None, width: int = 1) -> Table:
    """Open a table that must be there."""
    table = find(uri, version, width)
    if table is None:
        raise NslabelsError(f"{uri} is missing. Restore it; `nslabels verify` lists all that is damaged.")
    return table


def write(uri: str, rows: pa.Table | pa.RecordBatchReader, max_rows: int | None = None) -> list[FragmentMetadata]:
    """Write data files that no reader sees until they are committed."""
    drop_empty_commit(uri)
    fragments: list[FragmentMetadata] = write_fragments(
        rows,
        uri,
        mode="overwrite",
        max_rows_per_file=max_rows or FRAGMENT_ROWS,
        data_storage_version="2.2",
        storage_options=fs.lance_options(uri),
    )
    if fragments:
        fs.sync(*(f"{uri}/data/{name}" for name in _files(fragments)), f"{uri}/data")
    return fragments


def commit(
    uri: str, fragments: Iterable[FragmentMetadata], schema: pa.Schema, base: Table | None, fresh: Sequence[str] = ()
) -> Table:
    """Make `fragments`, in this order, the whole table, provided that it is still at `base`.

    If any has deleted rows, they must begin with all of `base`'s, each with as many rows as it was written with.
    `fresh` names data files of `base` whose digests are yet to be recorded.
    """
    fragments = list(fragments)
    known = (digests(base) | deletion_digests(base)) if base is not None else {}
    known = {name: digest for name, digest in known.items() if name not in fresh}
    deletions = _deletion_files(fragments)
    if new := [f"{uri}/{name}" for name in deletions if name not in known]:
        fs.sync(*new, f"{uri}/_deletions", uri)
    places = {name: f"{uri}/data/{name}" for name in _files(fragments)} | {name: f"{uri}/{name}" for name in deletions}
    sums = {name: known[name] if name in known else fs.digest(place) for name, place in places.items()}
    schema = schema.with_metadata((schema.metadata or {}) | {_DIGESTS: json.dumps(sums)})
    if not deletions:
        return _publish(uri, lance.LanceOperation.Overwrite(schema, fragments), base)
    # Merge is Lance's one operation that takes both deletion files and a schema. It leaves the numbering to us.
    assert base is not None
    kept = len(base.get_fragments())
    first = max(fragment.id for fragment in fragments[:kept]) + 1
    fragments[kept:] = [dataclasses.replace(new, id=number) for number, new in enumerate(fragments[kept:], first)]
    return _publish(uri, lance.LanceOperation.Merge(fragments, LanceSchema.from_pyarrow(schema)), base)


def _publish(uri: str, operation: lance.LanceOperation.BaseOperation, base: Table | None) -> Table:
    """Commit the version after `base`, or raise `Conflict` if it is certain that someone else has."""
    version = base.version if base is not None else 0
    conflict = Conflict(f"Another command changed {uri} meanwhile. Run this one again when that has ended.")
    drop_empty_commit(uri)
    # Lance only tries to create the next version's file, which a clean-up of old versions may have removed.
    if base is not None and base.latest_version != version:
        raise conflict
    transaction = lance.Transaction(version, operation)
    try:
        table = Table.commit(uri, transaction, max_retries=0, storage_options=fs.lance_options(uri))
    except (OSError, CommitConflictError) as error:
        # A server may have made the commit and lost its answer. Writing it again would double its rows.
        newest = find(uri)
        if newest is None or newest.version == version:
            raise
        winner = find(uri, version + 1)
        made = winner.read_transaction(version + 1) if winner is not None else None
        if winner is None or made is None or made.uuid != transaction.uuid:
            raise conflict from error
        table = winner
    fs.sync(f"{uri}/_versions/{_LAST_VERSION - table.version:020}.manifest", f"{uri}/_versions")
    if base is None:
        fs.sync(uri, os.path.dirname(uri) or ".")
        inventory.note_table(uri)
    return table


def digests(table: Table) -> dict[str, str | None]:
    """Return each data file's digest as it was committed. It is None for a file that something else wrote."""
    return _recorded(table, _files(fragment.metadata for fragment in table.get_fragments()))


def deletion_digests(table: Table) -> dict[str, str | None]:
    """Return the same for the files that list deleted rows, by their paths below the table."""
    return _recorded(table, _deletion_files(fragment.metadata for fragment in table.get_fragments()))


def _recorded(table: Table, names: list[str]) -> dict[str, str | None]:
    recorded = json.loads((table.schema.metadata or {}).get(_DIGESTS, "{}"))
    return {name: recorded.get(name) for name in names}


def _deletion_files(fragments: Iterable[FragmentMetadata]) -> list[str]:
    return [str(fragment.deletion_file.path(fragment.id)) for fragment in fragments if fragment.deletion_file]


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
    kept = [fragment.metadata for fragment in base.get_fragments()] if base is not None else []
    if merge and base is not None and (tail := _small_tail(base)):
        kept[-len(tail) :] = _merged(uri, base, tail)
    return commit(uri, kept + fragments, schema, base)


def compact(uri: str, table: Table) -> Table:
    """Merge a long tail of small fragments in a commit of its own, which a table with deleted rows needs."""
    tail = _small_tail(table)
    if not tail:
        return table
    removed = [fragment.fragment_id for fragment in tail]
    merged = _merged(uri, table, tail)
    table = _publish(uri, lance.LanceOperation.Update(removed_fragment_ids=removed, new_fragments=merged), table)
    # That operation can't record the new files' digests.
    fragments = [fragment.metadata for fragment in table.get_fragments()]
    return commit(uri, fragments, table.schema, table, fresh=_files(merged))


def _small_tail(table: Table) -> list[LanceFragment]:
    """Return the last fragments, if many are small. Tiny ones merge among themselves, so a small write stays small."""
    fragments = table.get_fragments()
    sizes = [fragment.physical_rows for fragment in reversed(fragments)]
    small = list(takewhile(lambda size: size < FRAGMENT_ROWS // _MAX_SMALL_FRAGMENTS, sizes))
    tiny = list(takewhile(lambda size: size < _TINY_FRAGMENT, small))
    if len(small) - len(tiny) >= _MAX_SMALL_FRAGMENTS:
        return fragments[-len(small) :]
    return fragments[-len(tiny) :] if len(tiny) >= _MAX_SMALL_FRAGMENTS else []


def _merged(uri: str, table: Table, fragments: list[LanceFragment]) -> list[FragmentMetadata]:
    require_intact(uri, table, [fragment.metadata for fragment in fragments])
    return write(uri, pa.concat_tables(fragment.to_table() for fragment in fragments))


def require_intact(uri: str, table: Table, fragments: list[FragmentMetadata]) -> None:
    """Refuse damaged fragments. Call it before rewriting them, which would give damaged rows a new, matching digest."""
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
    """Return the matching rows' ids in order, in half the memory that going through one Arrow table takes."""
    room = np.empty(table.count_rows(), np.int64)  # whose pages cost nothing until they are written
    end = 0
    for batch in table.to_batches(["id"], filter=where, batch_size=SCAN_ROWS):
        room[end : end + len(batch)] = batch["id"].to_numpy()
        end += len(batch)
    room.resize(end, refcheck=False)
    if not ascending(room):
        room.sort()
    return room


def arrays(table: Table, columns: list[str]) -> list[NDArray[Any]]:
    """Return whole columns of numbers, in half the memory that going through one Arrow table takes."""
    empty = table.schema.empty_table()
    whole = [np.empty(table.count_rows(), empty[name].to_numpy().dtype) for name in columns]
    start = 0
    for batch in table.to_batches(columns, scan_in_order=True):
        for values, column in zip(whole, batch.columns, strict=True):
            values[start : start + len(batch)] = column.to_numpy()
        start += len(batch)
    return whole


def positions_of(table: Table, wanted: dict[str, pa.Array]) -> Ids:
    """Return the positions of the rows in which any of these columns has one of its wanted values."""
    wanted = {name: values for name, values in wanted.items() if len(values)}
    found = [np.empty(0, np.int64)]
    start = 0
    for batch in table.to_batches(list(wanted), batch_size=FRAGMENT_ROWS, scan_in_order=True) if wanted else ():
        matches = [_is_in(batch[name], values) for name, values in wanted.items()]
        found.append(start + np.flatnonzero(np.logical_or.reduce(matches)))
        start += len(batch)
    return np.concatenate(found)


def _is_in(column: pa.Array, values: pa.Array) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_]
    if len(values) > _MAX_SIEVED or not pa.types.is_integer(column.type) or column.null_count:
        matches = pc.is_in(column, values).to_numpy(zero_copy_only=False)
        return matches
    # Nearly every row is ruled out by its low 16 bits, which is many times faster than hashing it.
    numbers = column.to_numpy()
    sieve = np.zeros(1 << 16, bool)
    sieve[values.to_numpy().astype(np.uint16)] = True
    matches = np.asarray(sieve.take(numbers.astype(np.uint16)), bool)
    left = np.flatnonzero(matches)
    matches[left] = np.isin(numbers[left], values.to_numpy())
    return matches


def ascending(values: Ids) -> bool:
    return bool((values[1:] > values[:-1]).all())


def distinct(values: Ids) -> Ids:
    """Return the distinct values in order. `np.unique`, which hashes, is fifty times slower on a million ids."""
    ordered = values if ascending(values) else np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def list_column(matrix: NDArray[Any]) -> pa.ListArray:
    """Return one list for each row of `matrix`."""
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), matrix.ravel())


def matrix(column: pa.ChunkedArray | pa.Array) -> NDArray[Any]:
    """Return the inverse of `list_column`, for a column that is not empty."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values: NDArray[Any] = lists.flatten().to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(len(lists), -1)


def take(table: Table, positions: Ids, columns: Sequence[str]) -> pa.Table:
    """Return the rows at these positions, in the order asked; all null for a position of -1."""
    found = distinct(positions[positions >= 0])
    schema = table.schema
    # Reading a range is many times faster for each row, but the rows between must be narrow.
    narrow = all(pa.types.is_primitive(kind := schema.field(name).type) or kind == pa.string() for name in columns)
    if len(found) and (span := int(found[-1] - found[0]) + 1) <= len(found) * (_DENSE if narrow else 1):
        rows = table.to_table(list(columns), offset=int(found[0]), limit=span)
        places = positions - found[0]
    else:
        rows = table.take(pa.array(found), columns=list(columns))
        places = np.searchsorted(found, positions)
    if len(rows) == len(found) == len(positions) and ascending(positions):
        return rows
    return rows.take(pa.array(places, mask=positions < 0))


class ById:
    """This gives random access by id, whatever order a compaction has left the rows in.

    Ids come in long consecutive runs, so only each run's start is held. Safe to share between threads.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        runs = [np.empty((3, 0), np.int64)]
        offset = 0
        for batch in filter(len, table.to_batches(columns=["id"], batch_size=SCAN_ROWS, scan_in_order=True)):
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
        """Return the position of each id, or -1."""
        if not len(self._first):
            return np.full(len(wanted), -1)
        run = np.searchsorted(self._first, wanted, side="right") - 1
        within = wanted - self._first[run]
        return np.where((run >= 0) & (within < self._length[run]), self._offset[run] + within, -1)

    def take(self, wanted: Ids, columns: Sequence[str]) -> pa.Table:
        """Return one row for each id, in the order asked; all null for an id that the table lacks."""
        return take(self.table, self.positions(wanted), columns)
