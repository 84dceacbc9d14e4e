"""Tables and results on stdout."""

import json
import re
import sys
from typing import Any

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nslabels.errors import require
from nslabels.io.cells import FORMULAS
from nslabels.io.table_writer import distinct, plain, write_csv, write_parquet

MAX_ROWS = 200
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def write(table: pa.Table, format: str) -> None:
    """`format` is one of the `sql` command's, or `object` for `--json`."""
    for place, field in enumerate(table.schema) if format != "parquet" else ():
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":  # which Python's datetime can't hold
            table = table.set_column(place, field.name, table[place].cast(pa.string()))
    if format == "table":
        print_table(table)
    elif format == "csv":
        write_csv(table.to_reader(10_000), sys.stdout, FORMULAS)
    elif format == "parquet":
        require(not sys.stdout.isatty(), "Parquet is binary. Send it to a file: add `> result.parquet`.")
        write_parquet(table.to_reader(), sys.stdout.buffer)
    else:
        print_json(table if format == "json" else {"columns": distinct(table.column_names), "rows": table})


def print_json(value: Any) -> None:
    print(json.dumps(plain(value)))


def print_table(table: pa.Table, most: int = MAX_ROWS) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for field in table.schema:
        numeric = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        grid.add_column(_text(field.name), justify="right" if numeric else "left", overflow="fold")
    for row in zip(*(column.to_pylist() for column in table.slice(0, most).columns), strict=True):
        grid.add_row(*map(_text, row))
    # In a pipe there is no edge to fold at.
    Console(width=None if sys.stdout.isatty() else 10_000).print(grid)
    if len(table) > most:
        print(f"({most} of {len(table):,} rows; --json has them all)")


def _text(value: Any) -> Text:
    """Never markup or terminal codes, whatever a name holds."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], _cell(value)))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_cell, value)) + "]"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
