"""What the renderers share: tables, JSON, paths and commands as they are printed."""

from __future__ import annotations

import json
import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nslabels.errors import printable
from nslabels.io.table_writer import plain

MAX_ROWS = 200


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
    return Text(printable(_cell(value)))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_cell, value)) + "]"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


if TYPE_CHECKING:
    from nslabels.stats import Comparison


Commands = list[list[str]]
MAX_CLASSES = 30
QUERY = ["query", "conf > 0.3", "--balance", "auto"]


def shell_line(words: list[str]) -> str:
    plain = [not set(word) & set('"$`\\!') for word in words]
    return " ".join(f'"{w}"' if safe and " " in w else shlex.quote(w) for w, safe in zip(words, plain, strict=True))


def short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if "://" in path or relative.startswith("..") else relative


def percentages(table: pa.Table, *names: str) -> pa.Table:
    for name in names:
        texts = [None if value is None else f"{value:6.1%}" for value in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(texts, pa.string()))
    return table


def with_interval(table: pa.Table) -> pa.Table:
    if "precision" not in table.column_names:
        return table
    rows = table.select(["low", "high"]).to_pylist()
    intervals = [None if row["low"] is None else f"{row['low']:.0%} to {row['high']:.0%}" for row in rows]
    table = percentages(table, "precision").drop_columns(["low", "high"])
    return table.append_column("95% interval", pa.array(intervals, pa.string()))


def describe_comparison(comparison: Comparison) -> str:
    low, high = (100 * end for end in comparison.interval)
    return (
        f"{comparison.model} against {comparison.baseline}: {100 * comparison.difference:+.1f} points "
        f"(95% interval {low:+.1f} to {high:+.1f}; fixed {comparison.fixed:,}, broke {comparison.broke:,}): "
        f"{comparison.verdict}."
    )
