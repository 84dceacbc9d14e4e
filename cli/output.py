"""What the renderers share: tables, JSON, paths and commands as they are printed."""

from __future__ import annotations

import io
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nslabels.errors import printable
from nslabels.io.table_writer import plain

if TYPE_CHECKING:
    from nslabels.stats import Comparison

Commands = list[list[str]]  # what a renderer suggests running next, each without `nslabels`
MAX_ROWS = 200
MAX_CLASSES = 30
QUERY = ["query", "conf > 0.3", "--balance", "auto"]
_MAX_CELL = 20_000  # characters


class _Escaping(io.TextIOBase):
    """A text stream that spells out control codes, and whatever the stream beneath can't encode."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()


@contextmanager
def escaped_stdout() -> Iterator[None]:
    """Make everything that is printed safe for a terminal, whatever the names in it hold."""
    with redirect_stdout(_Escaping(sys.stdout)):
        yield


def print_json(value: Any) -> None:
    print(json.dumps(plain(value)))


def print_table(table: pa.Table, most: int = MAX_ROWS) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for field in table.schema:
        numeric = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        grid.add_column(_text(field.name), justify="right" if numeric else "left", overflow="fold")
    for row in zip(*(column.to_pylist() for column in table.slice(0, most).columns), strict=True):
        grid.add_row(*map(_text, row))
    # In a pipe there is no edge to fold at. Styles would be control codes.
    Console(width=None if sys.stdout.isatty() else 10_000, color_system=None).print(grid)
    if len(table) > most:
        print(f"({most} of {len(table):,} rows; --json has them all)")


def _text(value: Any) -> Text:
    """Return a cell's text, which is never markup or terminal codes."""
    text = _cell(value)
    return Text(printable(text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}..."))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_cell, value[:_MAX_CELL])) + "]"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def shell_line(words: list[str]) -> str:
    """Return a command as it would be typed, in double quotes where those are safe, since SQL has single ones."""

    def quoted(word: str) -> str:
        return f'"{word}"' if " " in word and not set(word) & set('"$`\\!') else shlex.quote(word)

    return " ".join(map(quoted, words))


def short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if "://" in path or relative.startswith("..") else relative


def with_short_paths(table: pa.Table) -> pa.Table:
    paths = pa.array(map(short_path, table["path"].to_pylist()), pa.string())
    return table.set_column(table.column_names.index("path"), "path", paths)


def percentages(table: pa.Table, *names: str) -> pa.Table:
    for name in names:
        texts = [None if value is None else f"{value:6.1%}" for value in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(texts, pa.string()))
    return table


def with_interval(table: pa.Table) -> pa.Table:
    """Return a table with its `precision`, `low` and `high`, if it has them, as text."""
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
