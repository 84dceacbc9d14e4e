"""Files that name classes: a name a line, a table with ids, or names with descriptions."""

import csv
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nslabels.errors import NslabelsError, listing, require
from nslabels.io import excel, headers
from nslabels.io.cells import CONTROL, class_name
from nslabels.io.headers import column_key
from nslabels.io.text import InputFile
from nslabels.limits import check_classes
from nslabels.options.base import Location

WORDNET_ID = re.compile(r"n\d{8}")
_ID_TITLE = re.compile(r"((class|label|category)_?)?(id|index|idx|number|num|no|code|key)|wnid|synset|#")
_NAME_TITLE = re.compile(
    r"((class|label|category|display|sign|species)_?)?names?|labels?|class(es)?|categor(y|ies)|species|breed|target"
)
_DESCRIPTION_TITLE = re.compile(r"descriptions?|prompts?|definition|text|caption")
_NOT_A_CLASS = re.compile(r"[,;\t]*|sep=.|# .*|```.*")
_HEADER_WITHIN = 10  # rows
_ID_THEN_NAME = re.compile(rf"(\d+|{WORDNET_ID.pattern})(\s*[,;:|=\t]\s*|\.?\s+)(.+)")
_NAME_THEN_ID = re.compile(r"(.+?)\s*[,;:|=\t]\s*(\d+)")


@dataclass(frozen=True)
class ClassTable:
    """The classes that a file names, by the ids that labels may use in their place."""

    names: dict[str, str]
    has_ids: bool  # otherwise the ids are the names' positions, from 0
    origin: str  # what to call it in messages
    may_have_header: bool = False  # it is a spreadsheet's one column, and the first name could be a title


def read_class_table(source: Location | InputFile | Sequence[str] | Mapping[Any, str]) -> ClassTable:
    """Read a file of class names, with or without a header and ids. In Python it may be a list, or a dict by id."""
    if isinstance(source, str | os.PathLike | InputFile):
        file = _existing(source)
        origin = str(file.path)
        pairs = _pairs_of_json(file.read_json(), origin) if file.suffix == ".json" else _pairs_of_rows(file)
        untitled = file.suffix in (".csv", ".tsv", *excel.SUFFIXES) and _read_rows(file)[1] is None
    else:
        untitled = False
        origin = "classes"
        pairs = _pairs_of_json(dict(source) if isinstance(source, Mapping) else list(source), origin)
    names = _checked([name for _, name in pairs], origin)
    has_ids = pairs[0][0] is not None
    ids = [plain_id(str(key)) for key, _ in pairs] if has_ids else list(map(str, range(len(names))))
    twice = [key for key, count in Counter(ids).items() if count > 1]
    require(not twice, f"{origin} gives these ids to more than one class: {listing(twice)}.")
    return ClassTable(dict(zip(ids, names, strict=True)), has_ids, origin, untitled and not has_ids)


def read_classes(location: Location) -> list[str]:
    """Return the class names in a file, in the order of a model's outputs."""
    table = read_class_table(location)
    if not all(map(str.isdecimal, table.names)):
        return list(table.names.values())
    ids = sorted(map(int, table.names))
    require(
        ids == list(range(len(ids))),
        f"The ids in {table.origin} must count from 0 with no gaps, since here they stand for positions.",
    )
    return [table.names[str(number)] for number in ids]


def read_class_prompts(value: Location | Sequence[str] | Mapping[str, str | None]) -> dict[str, str | None]:
    """Return each class's description, or None, by its name.

    `value` is `a,b,c`, a list of names, a dict, or a file. A file has `name` or `name: description` on each line, or
    is a table of those two columns, or a JSON list or object.
    """
    origin = "--classes"
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif not isinstance(value, str | os.PathLike):
        pairs = [_name_and_description(str(item)) for item in value]
    elif isinstance(value, str) and "," in value and not os.path.isfile(os.path.expanduser(value)):
        pairs = [(name, None) for name in next(csv.reader([value.replace("\n", " ")], skipinitialspace=True))]
    else:
        require(
            os.path.isfile(os.path.expanduser(value)),
            f"There is no file of classes {value}. Give a file, or two names or more with commas between: cat,dog.",
        )
        origin = os.fspath(value)
        pairs = _described(_existing(value))
    pairs = [(name, description) for name, description in pairs if class_name(str(name)) or description]
    names = _checked([name for name, _ in pairs], origin)
    return {name: " ".join(str(text or "").split()) or None for name, (_, text) in zip(names, pairs, strict=True)}


def plain_id(text: str) -> str:
    """Return an id as it is compared: 7, 007 and 7.0 are one."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", text, re.ASCII)
    return number[1] if number else text


def _existing(source: Location | InputFile) -> InputFile:
    if isinstance(source, InputFile):
        return source
    path = Path(source).expanduser()
    require(path.is_file(), f"There is no file of classes {path}.")
    return InputFile(path)


def _checked(written: Sequence[object], origin: str) -> list[str]:
    names = [class_name(str(name)) for name in written]
    check_classes(len(names), origin)
    require(len(names) > 1, f"{origin} must name two classes or more. In a file, put one on each line.")
    require(all(names), f"A class in {origin} has no name.")
    garbled = [ascii(name) for name in names if CONTROL.search(name)]
    require(not garbled, f"These classes in {origin} have a control character in them: {listing(garbled)}.")
    twice = [name for name, count in Counter(names).items() if count > 1]
    require(not twice, f"{origin} names these classes more than once: {listing(twice)}. Tell them apart.")
    return names


def _pairs_of_json(value: Any, origin: str) -> list[tuple[object, object]]:
    """Return (id, name) for a list of names, or for a mapping in either direction."""
    if isinstance(value, dict):
        value = value.get("id2label") or value.get("categories") or value
    if isinstance(value, list) and all(isinstance(item, dict) and {"id", "name"} <= item.keys() for item in value):
        return [(item["id"], item["name"]) for item in value]
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return [(None, name) for name in value]
    if isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        return list(value.items())
    if isinstance(value, dict) and all(isinstance(item, int) for item in value.values()):
        return [(number, name) for name, number in value.items()]
    raise NslabelsError(f"{origin} must be a list of class names, or map ids to names.")


def _pairs_of_rows(file: InputFile) -> list[tuple[object, object]]:
    lines, table = _read_rows(file)
    if table:
        titles, rows = table
        ids, names = _id_and_name_columns(titles, rows, file)
        return [(None if ids is None else row[ids], row[names]) for row in rows]
    for pattern, id_group, name_group in ((_ID_THEN_NAME, 1, 3), (_NAME_THEN_ID, 2, 1)):
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        pairs: list[tuple[object, object]] = [(match[id_group], _unquoted(match[name_group])) for match in found]
        if found and len(found) >= len(lines) - 1 and _are_ids(found, pairs):
            # The first line may be a header.
            require(all(map(pattern.fullmatch, lines[1:])), f"Some lines of {file.path} have an id, and one has none.")
            return pairs
    return [(None, _unquoted(line)) for line in lines]


def _are_ids(found: list[re.Match[str]], pairs: list[tuple[object, object]]) -> bool:
    """Tell `1 cat` from a class called `30 mph`: with only a space between, the numbers must count the lines."""
    ids = [str(key) for key, _ in pairs]
    if len(pairs) < 2 or len({name for _, name in pairs}) < len(pairs) / 2 + 1:
        return False
    if found[0].re is _NAME_THEN_ID or found[0][2].strip(" .") or not ids[0].isdecimal():
        return True
    return list(map(plain_id, ids)) in ([str(n + start) for n in range(len(ids))] for start in (0, 1))


def _read_rows(file: InputFile) -> tuple[list[str], tuple[list[str], list[list[str]]] | None]:
    """Return a file's lines, but for blank ones and comments. If it has a header, also return its titles and rows."""
    if file.suffix in excel.SUFFIXES:
        rows = [cells for _, cells in next(iter(excel.read_sheets(file).values()), [])]
        lines = ["\t".join(cells).strip() for cells in rows]
        start = next((row for row, cells in enumerate(rows[:_HEADER_WITHIN]) if _is_header(cells, row, lines)), None)
        rows = [] if start is None else rows[start:]
    else:
        lines = [line for line in re.split("[\r\n]", file.read_text()) if not _NOT_A_CLASS.fullmatch(class_name(line))]
        rows = _rows_from_header(lines, file)
    if not rows:
        return [line.strip() for line in lines], None
    width = len(rows[0])
    require(
        not any(any(row[width:]) for row in rows),
        f"A row of {file.path} has more cells than its header. Put a name that holds a comma in double quotes.",
    )
    return lines, (list(map(column_key, rows[0])), [row + [""] * (width - len(row)) for row in rows[1:]])


def _rows_from_header(lines: list[str], file: InputFile) -> list[list[str]]:
    """Return the header and the rows below it, or nothing if there is no header."""
    found = [
        (len(cells), line, delimiter)
        for delimiter, rows in headers.first_rows(lines[:_HEADER_WITHIN]).items()
        for line, cells in rows
        if delimiter != headers.SPACES and _is_header(cells, line - 1, lines)
    ]
    if not found:
        return []
    width, line, delimiter = max(found, key=lambda header: (header[0], -header[1]))
    if width == 1:
        return [[_unquoted(text.strip())] for text in lines]
    try:
        return [cells for _, cells in headers.split_rows((f"{text}\n" for text in lines[line - 1 :]), delimiter)]
    except headers.CsvError as error:
        raise NslabelsError(f"{file.path} {error}. Check its quotation marks.") from None


def _is_header(cells: list[str], row: int, lines: list[str]) -> bool:
    """Tell whether a row is a header. Below the first, it takes two titles to tell it from a class."""
    if row == 0 and cells in (["id"], ["index"]):
        return len(lines) > 1 and lines[1].strip().isdecimal()
    if row == 0 and cells in (["0"], ["", "0"]):  # what pandas calls a column that has no name
        return len(lines) > 1 and not lines[1].strip().isdecimal()
    titles = list(map(column_key, cells))
    kinds = (_NAME_TITLE, _ID_TITLE, _DESCRIPTION_TITLE) if len(titles) > 1 else (_NAME_TITLE,)
    known = [title for title in titles if any(kind.fullmatch(title) for kind in kinds)]
    return len(known) > min(row, 1) and not any(map(str.isdecimal, titles))


def _id_and_name_columns(titles: list[str], rows: list[list[str]], file: InputFile) -> tuple[int | None, int]:
    places = [place for place in range(len(titles)) if any(row[place] for row in rows)] or [0]
    if len(places) == 1:
        require(not _ID_TITLE.fullmatch(titles[places[0]]), f"{file.path} has ids, but no class names.")
        return None, places[0]
    numeric = [place for place in places if all(plain_id(row[place]).lstrip("-").isdecimal() for row in rows)]
    titled_ids = [place for place in places if _ID_TITLE.fullmatch(titles[place])]
    # A column of numbers is the ids if it is titled like a label or not at all: counts of images are not.
    other_ids = [place for place in numeric if _NAME_TITLE.fullmatch(titles[place])]
    ids = next(iter(titled_ids + other_ids + [place for place in numeric if not titles[place]]), None)
    others = [place for place in places if place != ids and titles[place]]
    names = [place for place in others if _NAME_TITLE.fullmatch(titles[place])] or others
    if len(names) > 1:
        names = [place for place in names if "name" in titles[place]]
    require(len(names) == 1, f"Can't tell which column of {file.path} has the class names. Call it `name`.")
    return ids, names[0]


def _described(file: InputFile) -> list[tuple[Any, Any]]:
    if file.suffix == ".json":
        value = file.read_json()
        by_name = isinstance(value, dict) and not any(map(str.isdecimal, value))
        if by_name and all(isinstance(item, str | None) for item in value.values()):
            return list(value.items())
        return [(name, None) for _, name in _pairs_of_json(value, str(file.path))]
    lines, table = _read_rows(file)
    if table:
        titles, rows = table
        described = next((place for place, title in enumerate(titles) if _DESCRIPTION_TITLE.fullmatch(title)), None)
        untitled = ["" if place == described else title for place, title in enumerate(titles)]
        _, names = _id_and_name_columns(untitled, rows, file)
        return [(row[names], None if described is None else row[described]) for row in rows]
    pairs = _pairs_of_rows(file)
    if pairs and pairs[0][0] is not None:
        return [(name, None) for _, name in pairs]
    if file.suffix == ".csv" and not any(": " in line for line in lines):
        return [(cells[0], ", ".join(cells[1:])) for cells in csv.reader(lines, skipinitialspace=True)]
    return list(map(_name_and_description, lines))


def _name_and_description(line: str) -> tuple[str, str | None]:
    name, *description = re.split(r":(?:\s+|$)|\t", line, maxsplit=1)
    return _unquoted(name), next(iter(description), None)


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"') if quoted else text
