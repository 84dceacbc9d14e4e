"""Users' own columns: their names and types in the `images` table."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from nslabels.io.cells import clean_name
from nslabels.relations.views import RESERVED

JSON_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def stored_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type that a column is kept in, if it is a single value. DuckDB can't filter on narrower ones."""
    types = pa.types
    if types.is_dictionary(kind):
        return stored_type(kind.value_type)
    if types.is_integer(kind):
        return pa.string() if kind == pa.uint64() else pa.int64()
    if types.is_floating(kind) or types.is_decimal(kind):
        return pa.float64()
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_timestamp(kind):
        return pa.timestamp("us", "UTC" if kind.tz else None)
    return kind if types.is_boolean(kind) or types.is_date32(kind) else None


def common_type(a: pa.DataType | None, b: pa.DataType) -> pa.DataType:
    if a in (None, b):
        return b
    return pa.float64() if {a, b} == {pa.int64(), pa.float64()} else pa.string()


def column_name(name: str) -> str:
    """Return a column's name in the table. Lance reads dots and backticks as syntax, and our own names are taken."""
    column = re.sub(r"[.`\x00-\x1f\x7f-\x9f\ud800-\udfff]", "_", name)
    return f"meta_{column}" if not column or column.startswith("_") or column.lower() in RESERVED else column


class ColumnTypes:
    """The columns of several lists or JSON objects together, each in a type that holds all its values."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType] = {}

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._types)

    def add(self, name: str, kind: pa.DataType) -> None:
        self._types[name] = common_type(self._types.get(name), kind)

    def update(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            self.add(name, JSON_TYPES[type(value)])


class Columns:
    """How one source's metadata goes into the table. `schema` is the table's once it has."""

    def __init__(self, schema: pa.Schema, metadata: pa.Schema) -> None:
        self.names: dict[str, str] = {}
        self.turned_to_text: list[str] = []
        for field in metadata:
            name = column_name(field.name)
            while name.lower() in map(str.lower, self.names.values()):  # SQL ignores case
                name = f"meta_{name}"
            index = next((i for i, other in enumerate(schema.names) if other.lower() == name.lower()), None)
            if index is None:
                schema = schema.append(pa.field(name, field.type))
            else:
                name, kind = schema.names[index], common_type(schema.types[index], field.type)
                if kind == pa.string() != schema.types[index]:
                    self.turned_to_text.append(name)
                schema = schema.set(index, pa.field(name, kind))
            self.names[field.name] = name
        self.schema = schema
        self._converters = {name: _converter(schema.field(name).type) for name in self.names.values()}

    def values(self, metadata: dict[str, Any] | None) -> dict[str, Any]:
        """Return an entry's metadata, by the table's names and in its types."""
        named = ((self.names[name], value) for name, value in (metadata or {}).items())
        return {
            name: None if value is None or value != value else self._converters[name](value) for name, value in named
        }


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    if kind == pa.string():
        return _as_text
    return float if kind == pa.float64() else lambda value: value


def _as_text(value: object) -> str | None:
    if isinstance(value, str):
        return clean_name(value) or None  # so that groups that look the same are the same
    # As Arrow would spell it, since that converts the rows that are stored already.
    return str(pa.scalar(value).cast(pa.string()))
