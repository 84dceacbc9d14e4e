"""Writing rows as CSV, JSON and Parquet."""

import csv
import dataclasses
import decimal
import io
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from nslabels.io.cells import guarded
from nslabels.threads import cores, map_ahead


def write_csv(rows: pa.RecordBatchReader, file: TextIO, risks: str) -> int:
    """Write rows as CSV, marking text that matches `risks` as text, and return how many there were."""

    def lines(batch: pa.RecordBatch) -> tuple[str, int]:
        columns = [_cells(column, risks) for column in batch.columns]
        # Arrow is ten times faster, but quotes all text or none. It also leaves a lone empty cell as a blank line.
        with suppress(pa.ArrowInvalid):
            if len(columns) > 1:
                sink = io.BytesIO()
                options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
                pyarrow.csv.write_csv(pa.table(columns, batch.schema.names), sink, options)
                return sink.getvalue().decode(), len(batch)
        return _quoted(zip(*(column.to_pylist() for column in columns), strict=True)), len(batch)

    file.write(_quoted([guarded(pa.array(rows.schema.names), risks).to_pylist()]))
    count = 0
    for text, size in map_ahead(lines, rows, min(cores(), 8)):
        file.write(text)
        count += size
    return count


def _cells(values: pa.Array, risks: str) -> pa.Array:
    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind):
        return guarded(values.cast(pa.string()), risks)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values.cast(pa.string())  # a float32 0.3 is 0.3, not 0.30000001192092896

    def cell(value: Any) -> str:
        return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, list | dict) else str(value)

    return pa.array([None if value is None else cell(value) for value in values.to_pylist()], pa.string())


def _quoted(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as CSV lines, quoted where they need it."""
    lines: list[str] = []
    # The writer quotes only those line breaks that its own line ending has, so it is given both.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def write_parquet(rows: pa.RecordBatchReader, file: BinaryIO) -> int:
    names = distinct(rows.schema.names)
    count = 0
    schema = pa.schema(zip(names, rows.schema.types, strict=True))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in rows:
            writer.write_batch(batch.rename_columns(names))
            count += len(batch)
    return count


def distinct(names: list[str]) -> list[str]:
    """Return the names with `_` after any repeat. SQL allows two columns one name, and JSON would lose one."""
    result: list[str] = []
    for name in names:
        while name in result:
            name += "_"
        result.append(name)
    return result


def plain(value: Any) -> Any:
    """Return `value` in the types that JSON has."""
    if isinstance(value, pa.Table):
        value = value.rename_columns(distinct(value.column_names)).to_pylist()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, decimal.Decimal):
        value = int(value) if value == int(value) else float(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
