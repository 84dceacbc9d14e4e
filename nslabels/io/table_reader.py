"""Reading a table from a file or from memory, with the line that each row came from."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io import cells, excel, headers, json_tables
from nslabels.io.headers import Header, Row, column_key
from nslabels.io.paths import is_image_path
from nslabels.io.text import InputFile, parse_json
from nslabels.options.base import Location

LINE = " line"  # no header can be this, since they are stripped
PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_TEXT = (".csv", ".tsv", ".txt", ".tab", ".lst")
SUFFIXES = (*PARQUET, *_JSON_LINES, ".json", *_TEXT, *excel.SUFFIXES)
_VALUES_AT_ONCE = 1 << 22


class TableReader:
    """A table in which the column `key` names images. `columns` has the names that all its columns go by.

    Parquet and tables in memory are `typed`. In the other formats every cell is stripped text, or null if it is empty.
    """

    def __init__(
        self, source: Location | Any, keys: Sequence[str], *, id_keys: Sequence[str] = (), exact: bool = False
    ) -> None:
        """Open a file, an `InputFile` or a table in memory.

        `key` is the first of `keys` that the table has. Unless `exact`, the next best is a column of image file names,
        and then one of `id_keys`. Given those, a text file that has none of these is taken to have no header.
        """
        self._keys = list(map(column_key, keys))
        self._id_keys = [] if exact else list(id_keys)
        self._exact = exact
        self._file = _input_file(source)
        self.path = self._file.path
        self.typed = not self.path.suffix or self._file.suffix in PARQUET
        self.unit = "line" if self._file.suffix in (*_TEXT, *_JSON_LINES) else "row"
        self._text_rows: Callable[[], Iterator[Row]]
        header = self._open()
        self.has_header = not header.invented
        self._names = list(map(column_key, header.titles))
        self.key = self._names[header.key]
        unused = {name for name in self._names if not name or name.startswith("__index_level")} - {self.key}
        self.columns = [name for name in self._names if name not in unused]
        self.titles = dict(zip(self._names, header.titles, strict=True))
        twice = [name for name, count in Counter(self.columns).items() if count > 1]
        require(not twice, f"{self.path} has more than one column called {listing(twice)}. Rename one.")

    def choose(self, asked: str | None, usual: Sequence[str], option: str) -> str | None:
        """Return the column `asked` for, or else the one with a `usual` name, of which the first is never in doubt."""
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
        """Yield these columns and `LINE`, in bounded memory. A file with no rows is an error."""
        read = self._parquet_batches if self.typed else self._text_batches
        count = 0
        for batch in read(list(columns or self.columns), max(1, _VALUES_AT_ONCE // values_per_row)):
            count += len(batch)
            yield batch
        require(count, f"{self.path} has no rows.")

    def read(self) -> pa.Table:
        return pa.concat_tables(self.batches())

    def sample(self, count: int) -> list[str]:
        """Return the first few values of the key column."""
        rows = next(self.batches([self.key], _VALUES_AT_ONCE // count))
        return list(cells.text(rows[self.key]).drop_null().to_pylist())

    def required_text(self, rows: pa.Table, column: str) -> pa.ChunkedArray:
        texts = cells.text(rows[column])
        self.refuse(rows, texts.is_null().to_numpy(), f"{column} is empty", "Fill it in, or remove the row.")
        return texts

    def refuse(self, rows: pa.Table, bad: Any, problem: str, hint: str, show: Any = None) -> None:
        """Raise if any row is `bad`. `problem` may have a `{}` for its value in `show`."""
        if bad.any():
            found = np.flatnonzero(bad)
            values = [str(show[int(row)])[:80] if show is not None else "" for row in found[:3]]
            lines = rows[LINE].take(found[:3]).to_pylist()
            problems = [(line, problem.replace("{}", value)) for line, value in zip(lines, values, strict=True)]
            raise self.error(problems, hint, len(found))

    def place(self, line: int) -> str:
        return f"{self.path.name}, {self.unit} {line}"

    def error(self, problems: Sequence[tuple[int, str]], hint: str, count: int = 0) -> NslabelsError:
        """Return an error that shows the first few of `count` problems, each with its line."""
        lines = [f"{self.place(line)}: {problem}." for line, problem in problems[:3]]
        if more := max(count, len(problems)) - len(lines):
            lines.append(f"And {more:,} more.")
        return NslabelsError("\n".join([*lines, hint]))

    def _open(self) -> Header:
        suffix = self._file.suffix
        if self.typed:
            return self._open_parquet()
        if suffix in excel.SUFFIXES:
            return self._open_workbook()
        if suffix in (".json", *_JSON_LINES):
            if _is_json_lines(self._file):
                return self._open_records(self._json_lines)
            records = json_tables.read_records(self._file)
            return self._open_records(lambda: enumerate(records, 1))
        return self._open_delimited()

    def _open_parquet(self) -> Header:
        schema = open_parquet(self._file).schema_arrow
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string(), pa.string_view())]
        first = next(self._read_parquet(1, texts), None)
        return self._header_of(schema.names, first.to_pylist()[0] if first else {})

    def _read_parquet(self, size: int, titles: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            yield from open_parquet(self._file).iter_batches(size, columns=titles)
        except (pa.ArrowException, OSError) as error:
            raise NslabelsError(f"Can't read {self.path} as Parquet: {first_line(error)}") from None

    def _open_records(self, records: Callable[[], Iterator[tuple[int, json_tables.Record]]]) -> Header:
        titles = {column_key(_json_text(name)): _json_text(name) for _, record in records() for name in record}

        def rows() -> Iterator[Row]:
            for line, record in records():
                named = {column_key(_json_text(name)): value for name, value in record.items()}
                yield line, [_json_text(named.get(name)) for name in titles]

        self._text_rows = rows
        return self._header_of(list(titles.values()), next(records(), (0, {}))[1])

    def _header_of(self, titles: list[str], first: Mapping[str, object]) -> Header:
        """Return the header of a table whose columns have names, given its first row."""
        names = list(map(column_key, titles))
        by_content = [
            column_key(name) for name, value in first.items() if isinstance(value, str) and is_image_path(value)
        ]
        wanted = self._keys if self._exact else [*self._keys, *by_content, *self._id_keys]
        key = next((key for key in wanted if key in names), None)
        if key is None:
            raise NslabelsError(
                f"{self.path} needs a column called {self._keys[0]}. It has: {listing(names) or 'none'}."
            )
        return Header("", titles, 0, names.index(key))

    def _find_header(self, rows: Mapping[str, list[Row]]) -> Header | None:
        header = headers.named_header(rows, self._keys)
        if header or self._exact:
            return header
        return headers.header_by_content(rows) or headers.named_header(rows, self._id_keys)

    def _open_workbook(self) -> Header:
        sheets = excel.read_sheets(self._file)
        found = {title: self._find_header({"": rows[: headers.HEADER_WITHIN]}) for title, rows in sheets.items()}
        lists = {title: header for title, header in found.items() if header}
        require(lists, f"No sheet of {self.path} has a header row with a column called {self._keys[0]}.")
        require(
            len(lists) == 1,
            f"Several sheets of {self.path} list images: {listing(lists)}. Save each as a file of its own.",
        )
        ((title, header),) = lists.items()
        self._text_rows = lambda: self._fitted((row for row in sheets[title] if row[0] > header.lines_above), header)
        return header

    def _open_delimited(self) -> Header:
        with self._file.open_text() as file:
            lines = list(islice(file, headers.HEADER_WITHIN))
        require(not any("\0" in text for text in lines), f"{self.path} can't be read as text. Save it again as UTF-8.")
        first = headers.first_rows(lines)
        header = self._find_header(first) or (headers.header_by_position(first) if self._id_keys else None)
        if header is None:
            start = next((text.strip()[:100] for text in lines if text.strip()), "(nothing)")
            raise NslabelsError(
                f"{self.path} needs a header row with a column called {self._keys[0]}. It starts: {start}"
            )

        def rows() -> Iterator[Row]:
            with self._file.open_text() as file:
                body = islice(file, header.lines_above, None)
                try:
                    yield from self._fitted(headers.split_rows(body, header.delimiter, header.lines_above), header)
                except headers.CsvError as error:
                    raise self.error([(error.line, str(error))], "Check its quotation marks.") from None

        self._text_rows = rows
        return header

    def _fitted(self, rows: Iterator[Row], header: Header) -> Iterator[Row]:
        """Yield the rows with one cell for each title."""
        width = len(header.titles)
        for line, row in rows:
            if header.delimiter == headers.SPACES and width <= 2 and len(row) > width:
                row = [*row[: width - 1], " ".join(row[width - 1 :])]
            if any(row[width:]):
                problem = f"{len(row)} cells under {width} {'columns' if header.invented else 'headers'}"
                quoting = f"Put a cell that holds {header.delimiter!r} in double quotes. " if header.delimiter else ""
                raise self.error(
                    [(line, problem)], f"{quoting}If the cells are labels, multi-label data can't be used."
                )
            row += [""] * (width - len(row))
            key = row[header.key]
            repeats_header = len(key) < 40 and "." not in key and column_key(key) == self.key  # in joined files
            if not repeats_header:
                yield line, row

    def _json_lines(self) -> Iterator[tuple[int, json_tables.Record]]:
        with self._file.open_text() as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    try:
                        record = parse_json(text.removeprefix("\ufeff"))
                    except ValueError as error:
                        raise self.error([(line, f"not a JSON object ({error})")], "Each line must hold one.") from None
                    if not isinstance(record, dict):
                        raise self.error([(line, "not a JSON object")], "Each line must hold one.")
                    yield line, record

    def _parquet_batches(self, columns: list[str], size: int) -> Iterator[pa.Table]:
        titles = [self.titles[column] for column in columns]
        done = 0
        for batch in self._read_parquet(size, titles):
            lines = np.arange(done, done + len(batch)) + 1
            done += len(batch)
            yield pa.table([*(batch[title] for title in titles), lines], names=[*columns, LINE])

    def _text_batches(self, columns: list[str], size: int) -> Iterator[pa.Table]:
        rows = self._text_rows()
        places = [self._names.index(column) for column in columns]
        while some := list(islice(rows, min(size, 100_000))):
            texts = (pa.array([row[place] or None for _, row in some], pa.string()) for place in places)
            yield pa.table([*map(cells.unguarded, texts), [line for line, _ in some]], names=[*columns, LINE])


def open_parquet(file: InputFile) -> Any:
    try:
        return pyarrow.parquet.ParquetFile(file.path if file.data is None else pa.BufferReader(file.data))
    except pa.ArrowException as error:
        raise NslabelsError(f"Can't read {file.path} as Parquet: {first_line(error)}") from None


def _input_file(source: Any) -> InputFile:
    if isinstance(source, InputFile):
        return source
    if not isinstance(source, str | os.PathLike):
        return InputFile(Path("table"), _as_parquet(source))
    file = InputFile(Path(source).expanduser())
    require(file.path.is_file(), f"There is no file {file.path}.")
    require(
        file.suffix in SUFFIXES,
        f"{file.path} is of no kind that can be read. Save a table as CSV, TSV, JSON, JSON Lines, Parquet or .xlsx.",
    )
    return file


def _as_parquet(table: Any) -> bytes:
    buffer = pa.BufferOutputStream()
    try:
        pyarrow.parquet.write_table(to_arrow(table), buffer)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise NslabelsError(f"Give a file, or a table from Arrow, pandas or Polars. {first_line(error)}") from None
    return bytes(buffer.getvalue())


def to_arrow(table: Any) -> pa.Table:
    """Return a table from Arrow, pandas or Polars, or a dict of columns, as Arrow's. Cells may be `Path`s."""
    if hasattr(table, "select_dtypes"):  # pandas
        objects = [name for name, kind in table.dtypes.items() if kind == "object"]
        table = table.copy()
        for name in objects:
            table[name] = table[name].map(_plain_path)
            kinds = set(map(type, table[name].dropna()))
            if str in kinds and kinds <= {str, int, float}:  # as a spreadsheet's column often is
                table[name] = table[name].map(str, na_action="ignore")
    elif isinstance(table, dict):
        table = {
            name: list(map(_plain_path, column)) if isinstance(column, list | tuple) else column
            for name, column in table.items()
        }
    return pa.table(table)


def _plain_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_json_lines(file: InputFile) -> bool:
    """Tell JSON Lines from one JSON value. Either is often saved with the other's extension."""
    with file.open_text() as text:
        first = [line.strip() for line in islice(text, 2)]
    if file.suffix in _JSON_LINES:
        return not "".join(first).startswith("[")
    return len(first) == 2 and all(line.startswith("{") and line.endswith("}") for line in first)


def _json_text(value: object) -> str:
    if value is None or value != value:
        return ""
    try:
        text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise NslabelsError("A JSON value is nested too deeply. Remove it.") from None
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()  # JSON allows half a pair
