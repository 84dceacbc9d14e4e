"""Reading a table from CSV, TSV, JSON Lines or Parquet, with the line that each row came from."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io import cells
from nslabels.io.cells import class_name
from nslabels.limits import check_classes
from nslabels.options.base import Location

LINE = " line"  # no header can be this, since they are stripped
PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", ".txt", ".tab")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows
_VALUES_AT_ONCE = 1 << 22

# A cell may hold the probabilities of 100,000 classes.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


def column_key(header: str) -> str:
    """Headers match whatever their case and spacing."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


class Sheet:
    """A table that has a column with one of the names `keys`: `key` is the first that it has.

    Parquet is `typed`. In the other formats every cell is stripped text, or null if it is empty.
    """

    def __init__(self, source: Location | Any, keys: Sequence[str]) -> None:
        """`source` is a file, or a table in memory, which is read as Parquet is."""
        self._keys, self._held = [column_key(key) for key in keys], _in_memory(source)
        self.path = Path("table" if self._held else source).expanduser()
        self._suffix = PARQUET[0] if self._held else self.path.suffix.lower()
        require(self._held or self.path.is_file(), f"There is no file {self.path}.")
        require(
            self._suffix in (*PARQUET, *_JSON_LINES, *_TEXT),
            f"{self.path} is of no kind that can be read. Save a table as CSV, TSV, JSON Lines or Parquet.",
        )
        self.typed = self._suffix in PARQUET
        self.unit = "row" if self.typed else "line"
        if self.typed:
            headers = (self._held or open_parquet(self.path)).schema_arrow.names
        elif self._suffix in _JSON_LINES:
            headers = list(dict.fromkeys(column_key(name) for _, row in self._objects() for name in row))
        else:
            self._delimiter, self._header_line, headers = self._find_header()
        self._headers = [column_key(header) for header in headers]
        self.columns = [name for name in self._headers if name and not name.startswith("__index_level")]
        twice = [name for name, count in Counter(self.columns).items() if count > 1]
        require(not twice, f"{self.path} has more than one column called {listing(twice)}. Rename one.")
        key = next((key for key in self._keys if key in self.columns), None)
        if key is None:
            raise NslabelsError(f"{self.path} needs a column called {self._keys[0]}. It has: {listing(self.columns)}.")
        self.key = key

    def choose(self, asked: str | None, usual: Sequence[str], option: str) -> str | None:
        """The column `asked` for, or else the one with a `usual` name, of which the first is never in doubt."""
        if asked is not None:
            require(column_key(asked) in self.columns, f"{self.path} has no column {asked}: {listing(self.columns)}.")
            return column_key(asked)
        found = [name for name in usual if name in self.columns]
        require(
            len(found) < 2 or found[0] == usual[0],
            f"More than one column of {self.path} could be meant: {listing(found)}. Choose with {option}.",
        )
        return found[0] if found else None

    def batches(self, columns: Sequence[str] | None = None, values_per_row: int = 16) -> Iterator[pa.Table]:
        """These columns and `LINE`, in bounded memory. A file with no rows is an error."""
        columns, size, count = list(columns or self.columns), max(1, _VALUES_AT_ONCE // values_per_row), 0
        for batch in self._parquet_batches(columns, size) if self.typed else self._text_batches(columns, size):
            count += len(batch)
            yield batch
        require(count, f"{self.path} has no rows.")

    def read(self) -> pa.Table:
        return pa.concat_tables(self.batches())

    def required_text(self, rows: pa.Table, column: str) -> pa.ChunkedArray:
        texts = cells.text(rows[column])
        self.refuse(rows, texts.is_null().to_numpy(), f"{column} is empty", "Fill it in, or remove the row.")
        return texts

    def refuse(self, rows: pa.Table, bad: Any, problem: str, mend: str, show: Any = None) -> None:
        """Raise if any row is `bad`. `problem` may have a `{}` for its value in `show`."""
        if bad.any():
            found = np.flatnonzero(bad)
            values = [str(show[int(row)])[:80] if show is not None else "" for row in found[:3]]
            lines = rows[LINE].take(found[:3]).to_pylist()
            problems = [(line, problem.replace("{}", value)) for line, value in zip(lines, values, strict=True)]
            raise self.error(problems, mend, len(found))

    def place(self, line: int) -> str:
        return f"{self.path.name}, {self.unit} {line}"

    def error(self, problems: Sequence[tuple[int, str]], mend: str, count: int = 0) -> NslabelsError:
        shown = [f"{self.place(line)}: {problem}." for line, problem in problems[:3]]
        more = max(count, len(problems)) - len(shown)
        return NslabelsError("\n".join([*shown, *[f"And {more:,} more."] * (more > 0), mend]))

    def _parquet_batches(self, columns: list[str], size: int) -> Iterator[pa.Table]:
        file, done = self._held or open_parquet(self.path), 0
        names = [file.schema_arrow.names[self._headers.index(column)] for column in columns]
        for batch in file.iter_batches(size, columns=names):
            lines = np.arange(done, done + len(batch)) + 1
            done += len(batch)
            yield pa.table([*(batch[name] for name in names), lines], names=[*columns, LINE])

    def _text_batches(self, columns: list[str], size: int) -> Iterator[pa.Table]:
        rows = self._json_rows() if self._suffix in _JSON_LINES else self._csv_rows()
        places = [self._headers.index(column) for column in columns]
        while some := list(islice(rows, min(size, 100_000))):
            texts = (pa.array([row[place] or None for _, row in some], pa.string()) for place in places)
            yield pa.table([*map(cells.unguarded, texts), [line for line, _ in some]], names=[*columns, LINE])

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with open_text(self.path) as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    try:
                        yield line, dict(json.loads(text).items())
                    except (ValueError, AttributeError):
                        raise self.error([(line, "not a JSON object")], "Each line must hold one.") from None

    def _json_rows(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in self._objects():
            named = {column_key(name): value for name, value in row.items() if value is not None and value == value}
            values = (named.get(name, "") for name in self._headers)
            yield line, [value.strip() if isinstance(value, str) else json.dumps(value) for value in values]

    def _parsed(self, file: Iterable[str], delimiter: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, each with the line that it starts on."""
        reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
        try:
            for raw in reader:
                if any(row := [cell.strip() for cell in raw]):
                    yield line, row
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise self.error([(line, f"can't be read as CSV ({error})")], "Check its quotation marks.") from None

    def _find_header(self) -> tuple[str, int, list[str]]:
        """The first line that names the key column among others, whatever is above it and whatever parts them."""
        with open_text(self.path) as file:
            lines = list(islice(file, _HEADER_WITHIN))
        found = []
        for line, text in enumerate(lines, 1):
            for delimiter in _DELIMITERS:
                with suppress(NslabelsError):  # it is not this delimiter
                    _, row = next(self._parsed([text], delimiter), (0, []))
                    if set(map(column_key, row)) & set(self._keys):
                        found.append((delimiter, line, row))
        require(
            found,
            f"{self.path} needs a header row with a column called {self._keys[0]}. "
            f"It starts: {next((text.strip()[:100] for text in lines if text.strip()), '(nothing)')}",
        )
        return min(found, key=lambda header: (sum(map(bool, header[2])) < 2, header[1], -len(header[2])))

    def _csv_rows(self) -> Iterator[tuple[int, list[str]]]:
        width, key = len(self._headers), self._headers.index(self.key)
        with open_text(self.path) as file:
            for line, row in self._parsed(islice(file, self._header_line, None), self._delimiter, self._header_line):
                if any(row[width:]):
                    problem = f"{len(row)} cells under {width} headers"
                    raise self.error([(line, problem)], f"Put a cell that holds {self._delimiter!r} in double quotes.")
                row += [""] * (width - len(row))
                # Joining two files repeats the header.
                if len(row[key]) > 40 or column_key(row[key]) != self.key:
                    yield line, row


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise NslabelsError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from None


def open_parquet(path: Path) -> Any:
    try:
        return pyarrow.parquet.ParquetFile(path)
    except pa.ArrowException as error:
        raise NslabelsError(f"Can't read {path} as Parquet: {first_line(error)}") from None


def _in_memory(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        return None
    buffer = pa.BufferOutputStream()
    try:
        pyarrow.parquet.write_table(pa.table(source), buffer)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise NslabelsError(f"Give a file, or a table from Arrow, pandas or Polars. {first_line(error)}") from None
    return pyarrow.parquet.ParquetFile(buffer.getvalue())


def read_classes(location: Location) -> list[str]:
    """Class names, one on each line, in the order of their numbers."""
    path = Path(location).expanduser()
    require(path.is_file(), f"There is no file of classes {path}.")
    with open_text(path) as file:
        names = [class_name(line.strip()) for line in file if line.strip()]
    check_classes(len(names), str(path))
    require(len(names) > 1, f"{path} must name two classes or more, one on each line.")
    twice = [name for name, count in Counter(names).items() if count > 1]
    require(not twice, f"{path} names these classes more than once: {listing(twice)}. Tell them apart.")
    return names
