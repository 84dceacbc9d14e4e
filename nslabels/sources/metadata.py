"""Users' own columns: their names and types in the `images` table."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from nslabels.relations.views import RESERVED


def stored_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that a column is kept in, if it is a single value. DuckDB can't filter on narrower ones."""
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
        return pa.timestamp("us")
    return kind if types.is_boolean(kind) or types.is_date32(kind) else None


def common_type(a: pa.DataType | None, b: pa.DataType) -> pa.DataType:
    if a in (None, b):
        return b
    return pa.float64() if {a, b} == {pa.int64(), pa.float64()} else pa.string()


def column_name(name: str) -> str:
    """Lance reads dots and backticks as syntax, and our own names are taken."""
    column = re.sub(r"[.`]", "_", name)
    return f"meta_{column}" if not column or column.startswith("_") or column.lower() in RESERVED else column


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
        """An entry's metadata, by the table's names and in its types."""
        named = ((self.names[name], value) for name, value in (metadata or {}).items())
        return {
            name: None if value is None or value != value else self._converters[name](value) for name, value in named
        }


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    if kind == pa.string():  # as Arrow would spell it, since that converts the rows that are stored already
        return lambda value: value if isinstance(value, str) else pa.scalar(value).cast(kind).as_py()
    return float if kind == pa.float64() else lambda value: value
