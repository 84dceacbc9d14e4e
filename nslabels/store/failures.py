"""The `failures` table: each file that could not be used the last time that it was tried."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from nslabels.errors import NslabelsError, counted, listing
from nslabels.store import Store, tables

SCHEMA = pa.schema({"path": pa.string(), "reason": pa.string(), "id": pa.int64()})


class Failure(NamedTuple):
    path: str
    reason: str
    id: int | None = None  # None for a file that never became an image


def read(store: Store) -> pa.Table:
    return _rows(tables.find(store.uri("failures")))


def update(store: Store, found: Iterable[Failure], is_resolved: Callable[[Failure], bool] = lambda _: False) -> None:
    """Record `found`, and forget the earlier failures for which `is_resolved` holds."""
    uri = store.uri("failures")
    new = {failure.path: failure for failure in found}
    while True:
        table = tables.find(uri)
        old = {row["path"]: Failure(**row) for row in _rows(table).to_pylist()}
        now = {path: failure for path, failure in old.items() if not is_resolved(failure)} | new
        if now == old:
            return
        with suppress(tables.Conflict):
            tables.replace(uri, pa.Table.from_pylist([failure._asdict() for failure in now.values()], SCHEMA), table)
            return


def describe(found: Iterable[Failure]) -> str:
    """Return a sentence for a notice or an error."""
    distinct = sorted({failure.path: failure for failure in found}.values())
    examples = listing((f"{failure.path} ({failure.reason})" for failure in distinct), 2)
    return f"{counted(len(distinct), 'file')} could not be used: {examples}."


def lost(found: Iterable[Failure]) -> NslabelsError:
    """Return the error for when too few files are left to go on."""
    return NslabelsError(f"{describe(found)} If they have moved, add their new folder, and they will keep their ids.")


def _rows(table: tables.Table | None) -> pa.Table:
    return SCHEMA.empty_table() if table is None else table.to_table()
