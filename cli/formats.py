"""Tables and results on stdout."""

import csv
import dataclasses
import decimal
import json
import math
import re
import sys
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nslabels.errors import require

MOST_ROWS = 200
# A spreadsheet would run text that starts like this, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)[=+\-@\t\r]")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def write(table: pa.Table, format: str) -> None:
    """`format` is one of the `sql` command's, or `object` for `--json`."""
    if format == "table":
        print_table(table)
    elif format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, table.column_names))
        for batch in table.to_batches(10_000):
            writer.writerows(map(_csv_cell, row) for row in zip(*map(_values, batch.columns), strict=True))
    elif format == "parquet":
        require(not sys.stdout.isatty(), "Parquet is binary. Send it to a file: add `> result.parquet`.")
        pyarrow.parquet.write_table(_distinctly_named(table), sys.stdout.buffer)
    else:
        print_json(table if format == "json" else {"columns": _distinctly_named(table).column_names, "rows": table})


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value)))


def print_table(table: pa.Table, title: str | None = None, most: int = MOST_ROWS) -> None:
    grid = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", pad_edge=False, show_edge=False)
    for field in table.schema:
        numeric = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        grid.add_column(_text(field.name), justify="right" if numeric else "left", overflow="fold")
    for row in zip(*map(_values, table.slice(0, most).columns), strict=True):
        grid.add_row(*map(_text, row))
    # In a pipe there is no edge to fold at.
    Console(width=None if sys.stdout.isatty() else 10_000).print(grid)
    if len(table) > most:
        print(f"({most} of {len(table):,} rows; JSON and CSV output have them all)")


def _values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    return list(column.to_pylist())


def _distinctly_named(table: pa.Table) -> pa.Table:
    """SQL allows two columns one name, and an object would lose one of them."""
    names: list[str] = []
    for name in table.column_names:
        while name in names:
            name += "_"
        names.append(name)
    return table.rename_columns(names)


def _plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, pa.Table):
        value = _distinctly_named(value).to_pylist()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, decimal.Decimal):
        value = int(value) if value == int(value) else float(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) else value
    return json.dumps(_plain(value)) if isinstance(value, list | dict | bool) else value


def _text(value: Any) -> Text:
    """Never markup or terminal codes, whatever a name holds."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], _cell(value)))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_cell, value)) + "]"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1 else f"{value:.4f}".rstrip("0").rstrip(".")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
