"""Writing rows as CSV, JSON and Parquet."""

import csv
import dataclasses
import decimal
import json
import math
import re
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
import pyarrow.parquet

from nslabels.exchange.cells import guarded


def write_csv(rows: pa.RecordBatchReader, file: TextIO, risks: re.Pattern[str]) -> int:
    """Text that matches `risks` is marked as text. Returns the number of rows."""

    def column(values: pa.Array) -> list[Any]:
        if pa.types.is_floating(values.type):  # a float32 0.3 is 0.3, not 0.30000001192092896
            return list(values.cast(pa.string()).to_pylist())
        return [cell(value) for value in values.to_pylist()]

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guarded(value, risks)
        return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, list | dict | bool) else value

    writer, count = csv.writer(file, lineterminator="\n"), 0
    writer.writerow(map(cell, rows.schema.names))
    for batch in rows:
        writer.writerows(zip(*map(column, batch.columns), strict=True))
        count += len(batch)
    return count


def write_parquet(rows: pa.RecordBatchReader, file: BinaryIO) -> int:
    names, count = distinct(rows.schema.names), 0
    schema = pa.schema(zip(names, rows.schema.types, strict=True))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in rows:
            writer.write_batch(batch.rename_columns(names))
            count += len(batch)
    return count


def distinct(names: list[str]) -> list[str]:
    """SQL allows two columns one name, and an object would lose one of them."""
    result: list[str] = []
    for name in names:
        while name in result:
            name += "_"
        result.append(name)
    return result


def plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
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
