"""Splitting lines into cells, and finding a table's header among its first rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from nslabels.io.cells import clean_name
from nslabels.io.paths import IMAGE_SUFFIX, is_image_path

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
SPACES = " "
DELIMITERS = (",", ";", "\t", "|", SPACES)
HEADER_WITHIN = 30  # rows

_PATH_THEN_REST = re.compile(rf'([^"]*?{IMAGE_SUFFIX})(?:\s+(.*))?', re.IGNORECASE)
_WORD = re.compile(r'"([^"]*)"|(\S+)')

# A cell may hold the probabilities of 100,000 classes.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@dataclass(frozen=True)
class Header:
    """The titles of a table's columns, and where its rows start."""

    delimiter: str
    titles: list[str]
    lines_above: int  # the first row, including the header's own line
    key: int  # the position of the column that names the images
    invented: bool = False  # the file has no header, so the titles are ours


class CsvError(ValueError):
    def __init__(self, line: int, cause: Exception) -> None:
        super().__init__(f"can't be read as CSV ({cause})")
        self.line = line


@lru_cache(1 << 16)  # JSON repeats its titles in every row
def column_key(title: str) -> str:
    """Return the name that a column goes by, which is the same whatever its title's case and spacing."""
    return re.sub(r"[\s-]+", "_", clean_name(title).removeprefix("# ").lower())


def split_rows(lines: Iterable[str], delimiter: str, lines_above: int = 0) -> Iterator[Row]:
    """Yield the rows that are not blank, with their cells stripped."""
    if delimiter == SPACES:
        for line, text in enumerate(lines, lines_above + 1):
            if text.strip() and not (text.startswith("#") and not _PATH_THEN_REST.fullmatch(text.strip())):
                yield line, _split_at_spaces(text.strip())
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines_above + 1
    try:
        for cells in reader:
            if any(row := [cell.strip() for cell in cells]):
                yield line, row
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise CsvError(line, error) from None


def _split_at_spaces(text: str) -> list[str]:
    """Split at spaces, except those inside quotes or inside a path that comes first and is followed by more."""
    found = _PATH_THEN_REST.fullmatch(text)
    if found and found[2]:
        return [found[1], *_words(found[2])]
    return _words(text)


def _words(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in _WORD.findall(text)]


def first_rows(lines: Sequence[str]) -> dict[str, list[Row]]:
    """Return the rows of these lines as each delimiter would split them."""
    rows: dict[str, list[Row]] = {delimiter: [] for delimiter in DELIMITERS}
    for delimiter, found in rows.items():
        for above, text in enumerate(lines):
            with suppress(CsvError):  # it is not this delimiter
                found.extend(split_rows([text], delimiter, above))
    return rows


def named_header(rows: Mapping[str, list[Row]], keys: Sequence[str]) -> Header | None:
    """Return the header that has a column called one of `keys`, whatever titles and notes are above it."""
    found = []
    for delimiter, some in rows.items():
        for line, cells in some:
            names = list(map(column_key, cells))
            key = next((key for key in keys if key in names), None)
            if key and not any(map(is_image_path, cells)):
                found.append(Header(delimiter, cells, line, names.index(key)))
    wide = [header for header in found if header.delimiter != SPACES and sum(map(bool, header.titles)) > 1]
    if wide:
        return min(wide, key=lambda header: (header.lines_above, -len(header.titles)))
    # A title such as "Image list" passes for one of these, and comes before the real one.
    return max(found, key=lambda header: header.lines_above, default=None)


def header_by_content(rows: Mapping[str, list[Row]]) -> Header | None:
    """Return the header of a table in which some column holds the names of image files. It may have none of its own."""
    found = []
    for delimiter, some in rows.items():
        start = next((index for index, (_, cells) in enumerate(some) if any(map(is_image_path, cells))), None)
        if start is None:
            continue
        line, cells = some[start]
        key = next(index for index, cell in enumerate(cells) if is_image_path(cell))
        body = [cells for _, cells in some[start:]]
        if delimiter == SPACES and key > 0 and not all(row[0].lstrip("-").isdigit() for row in body):
            continue  # these are paths with spaces in them
        above = some[start - 1][1] if start else []
        if len(above) == len(cells) > 1 and above[key] and sum(map(bool, above)) > 1:
            header = Header(delimiter, above, some[start - 1][0], key)
        else:
            header = _invented(delimiter, body, line - 1, key)
        fitting = sum(len(row) > max(key, 1) and is_image_path(row[key]) for row in body)
        found.append((line, 2 * fitting > len(body), header))
    first = min((line for line, _, _ in found), default=0)  # a delimiter that starts later would lose rows
    wide = [header for line, fits, header in found if fits and line == first]
    narrow = [header for line, _, header in found if len(header.titles) == 1 and line == first]
    return next(iter(wide + narrow), None)


def header_by_position(rows: Mapping[str, list[Row]]) -> Header | None:
    """Return a header for a table that has none, taking its first column to name the images."""
    for delimiter, some in rows.items():
        body = [cells for _, cells in some]
        if body and (delimiter == SPACES or all(len(row) > 1 for row in body)):
            return _invented(delimiter, body, 0, 0)
    return None


def _invented(delimiter: str, body: list[list[str]], lines_above: int, key: int) -> Header:
    """Title the columns: `path`, and `label` if only one other column can be that."""
    width = max(map(len, body))
    if delimiter == SPACES and width > 2 and key == 0 and not _has_column_of_numbers(body):
        width = 2  # the words after the path are one label
    titles = [f"column_{index + 1}" for index in range(width)]
    titles[key] = "path"
    others = {index: [row[index] for row in body if index < len(row)] for index in range(width) if index != key}
    if key > 0 and _counts_rows(others[0]):
        titles[0] = "id"
        del others[0]
    words = [index for index, cells in others.items() if not all(map(_is_number, filter(None, cells)))]
    candidates = words or list(others)
    if len(candidates) == 1:
        titles[candidates[0]] = "label"
    return Header(delimiter, titles, lines_above, key, invented=True)


def _has_column_of_numbers(body: list[list[str]]) -> bool:
    columns = list(zip(*body, strict=False))[1:]
    return len(set(map(len, body))) == 1 and any(all(map(_is_number, column)) for column in columns)


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 2 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?", cell))
