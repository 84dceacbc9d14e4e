"""The catalogue: a log of records in one Lance table. A thing exists once its record is committed."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import cast

import pyarrow as pa

from nslabels.errors import NslabelsError
from nslabels.store import tables
from nslabels.store.records import Numbered, Record


class Catalog:
    """This is a snapshot of the catalogue, which catches up whenever it writes."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._table: tables.Table | None = None
        self._parsed: dict[str, Record] = {}
        self.refresh()

    def refresh(self) -> None:
        newest = tables.find(self._uri)
        if newest is not None and self._table is not None and newest.version == self._table.version:
            return
        self._table = newest
        rows = self._table.to_table().sort_by("seq").to_pylist() if self._table is not None else []
        self._length = len(rows)
        self._bodies: dict[str, dict[str, str]] = {}
        for row in rows:
            self._bodies.setdefault(row["kind"], {})[row["key"]] = row["body"]

    def all[Kind: Record](self, kind: type[Kind]) -> list[Kind]:
        """Return the records of one kind, oldest first."""
        return [self.get(kind, key) for key in self._bodies.get(_name(kind), {})]

    def find[Kind: Record](self, kind: type[Kind], key: str | int) -> Kind | None:
        body = self._bodies.get(_name(kind), {}).get(str(key))
        if body is None:
            return None
        if body not in self._parsed:
            # Skip fields that a later release of the same format has added.
            fields = {name: value for name, value in json.loads(body).items() if name in kind.__dataclass_fields__}
            self._parsed[body] = kind(**fields)
        return cast(Kind, self._parsed[body])

    def get[Kind: Record](self, kind: type[Kind], key: str | int) -> Kind:
        record = self.find(kind, key)
        if record is None:
            raise NslabelsError(f"The store has no {_name(kind)} {key}. `nslabels status` lists what it holds.")
        return record

    def next_number(self, kind: type[Numbered]) -> int:
        return max(map(int, self._bodies.get(_name(kind), {})), default=0) + 1

    def put[Kind: Record](self, make: Callable[[], Kind]) -> Kind:
        """Commit the record that `make` returns.

        `make` sees the newest catalogue, and is called again if another writer gets in first.
        """
        while True:
            record = make()
            kind = _name(type(record))
            body = json.dumps(asdict(record))
            row = pa.table({"seq": [self._length], "kind": [kind], "key": [record.key], "body": [body]})
            with suppress(tables.Conflict):
                self._table = tables.append(self._uri, row, self._table)
                self._bodies.setdefault(kind, {})[record.key] = body
                self._length += 1
                return record
            self.refresh()


def _name(kind: type[Record]) -> str:
    return kind.__name__.lower()
