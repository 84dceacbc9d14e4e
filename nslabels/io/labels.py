"""From the values in a column of labels to class names. Each rule holds for the whole column or not at all."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

import pyarrow as pa

from nslabels.errors import listing
from nslabels.io import cells
from nslabels.io.cells import CONTROL, class_name
from nslabels.io.class_files import ClassTable, plain_id
from nslabels.io.table_reader import LINE, TableReader
from nslabels.io.text import parse_json
from nslabels.limits import check_classes

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category")
# Programs write these for a missing value, but each is also somebody's class.
DOUBTFUL_NAMES = frozenset(["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "\\N", "?", "-"])
MULTI_LABEL_HINT = (
    "Each image must have one class, so multi-label data can't be used. If such a name really is one class, list all "
    "the classes in a file and give it to `add` with --classes."
)

_WHOLE_NUMBER = re.compile(r"(-1|\d+)(?:\.0+|,00?)?|-?\d(?:\.\d+)?[eE]\+0\d", re.ASCII)
# Between names these always part them. `Pepper,_bell` is a comma and a space in a folder's name.
_SEPARATOR = re.compile(r"[|;\t\uff1b\u3001]|,(?![ _])")
# These also occur inside names, such as `T-shirt/top`, so the parts must be classes too.
_PUNCTUATION = re.compile(r",|\uff0c|\+|&|/| and |[\r\n]")


class LabelError(ValueError):
    """A label that can't be used. `value` is how it is written."""

    def __init__(self, value: str, problem: str, hint: str) -> None:
        super().__init__(f"{problem}. {hint}")
        self.value = value
        self.problem = problem
        self.hint = hint


def read_labels(
    reader: TableReader, rows: pa.Table, column: str, *, classes: ClassTable | None = None, known: Collection[str] = ()
) -> list[str | None]:
    """Return each row's class, or None. See `resolve_labels`."""
    values = _label_texts(rows[column])
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    check_classes(len(distinct), str(reader.path))
    try:
        names = resolve_labels(distinct, classes=classes, known=known)
    except LabelError as error:
        line = rows[LINE][values.index(error.value)].as_py()
        raise reader.error([(line, error.problem)], error.hint) from None
    return [None if value is None else names[value] for value in values]


def label_text(value: object) -> str | None:
    """Return a label of any type as the text that a CSV file would have for it."""
    if value is None or value != value:
        return None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def resolve_labels(
    values: Iterable[str], *, classes: ClassTable | None = None, known: Collection[str] = ()
) -> dict[str, str | None]:
    """Return the class, or None for a missing label, of each distinct value in a column. Raises `LabelError`.

    `classes` names labels that are ids. `known` are the store's classes, which are always taken as they are.
    """
    listed = {*known, *(classes.names.values() if classes else ())}
    spelling = {class_name(name): name for name in listed}
    names = {value: _single_name(value, spelling) for value in values}
    names = _plain_numbers(names, listed)
    if classes:
        names = _named(names, classes, known)
    else:
        refuse_multi_label(names, spelling)
    for value, name in names.items():
        if name and CONTROL.search(name):
            raise LabelError(value, f"label {name!r} has a line break or a control character in it", "Remove it.")
    spelling |= {class_name(name): name for name in known}
    return {value: name and spelling.get(name, name) for value, name in names.items()}


def refuse_multi_label(names: dict[str, str | None], known: Collection[str], *, folders: bool = False) -> None:
    """Raise if a name stands for several classes. The names of `folders` are seldom lists, so need more evidence."""
    unknown = {value: name for value, name in names.items() if name and name not in known}
    classes = {*known, *unknown.values()}
    unknown = {value: name for value, name in unknown.items() if name not in DOUBTFUL_NAMES}

    def refuse(value: str) -> None:
        raise LabelError(value, f"label {unknown[value][:80]!r} names several classes", MULTI_LABEL_HINT)

    for value, name in unknown.items():
        separated = _parts(_SEPARATOR, name)
        if len(separated) > 1 and (not folders or classes.issuperset(separated)):
            refuse(value)
        joined = _parts(_PUNCTUATION, name)
        if len(joined) > 1 and classes.issuperset(joined):
            refuse(value)
        if not folders and re.fullmatch(r"\d+(,? \d+)+", name):
            refuse(value)
    if folders:
        return
    punctuated = {value: parts for value, name in unknown.items() if len(parts := _parts(_PUNCTUATION, name)) > 1}
    if _share_parts(list(punctuated.values()), classes):
        refuse(next(iter(punctuated)))
    for separator in (" ", "_", "-"):
        words = {value: name.split(separator) for value, name in unknown.items() if separator in name}
        of_classes = [value for value, parts in words.items() if classes.issuperset(parts)]
        # One `sea lion` beside `sea` and `lion`, among many other names of several words, is a class.
        if 2 * len(of_classes) > len(words):
            refuse(of_classes[0])
        if separator == " " and _have_few_words(list(words.values())):
            refuse(next(iter(words)))


def _share_parts(names: list[list[str]], classes: set[str]) -> bool:
    """Tell whether most of these names have a part that is a class, or that stands elsewhere in another name."""
    places = defaultdict(set)
    for parts in names:
        for place, part in enumerate(parts):
            places[part].add(place)
    sharing = sum(any(part in classes or len(places[part]) > 1 for part in parts) for parts in names)
    return 2 * sharing > len(names)


def _have_few_words(names: list[list[str]]) -> bool:
    """Tell lists of tags from names. A few tags make many lists of many lengths, but names have words of their own."""
    return len(names) > len({word for words in names for word in words}) and len(set(map(len, names))) > 1


def _parts(separator: re.Pattern[str], name: str) -> list[str]:
    return [part.strip() for part in separator.split(name) if part.strip()]


def _label_texts(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_nested(column.type):
        return list(map(label_text, column.to_pylist()))
    return list(cells.text(column).to_pylist())


def _single_name(value: str, known: Collection[str]) -> str | None:
    """Return a cell's name, taking it out of a list of one. An empty list or a spreadsheet's error is no name."""
    name = class_name(value)
    if name in known:
        return name
    items = _list_items(name)
    if items is not None:
        if len(items) > 1:
            raise LabelError(value, f"label {name[:80]} is a list of several classes", MULTI_LABEL_HINT)
        name = class_name(label_text(items[0]) or "") if items else ""
    return name if name and not cells.is_error(name) else None


def _list_items(text: str) -> list[object] | None:
    """Return the items of a list as JSON, Python, NumPy, R or Label Studio writes it; None for any other text."""
    inside = re.fullmatch(r"\[(.*)\]|\{(.*)\}|c?\((['\"].*)\)|\((.*,.*)\)", text, re.DOTALL)
    if not inside:
        return None
    with suppress(ValueError):
        value = parse_json(text)
        if isinstance(value, dict) and list(value) == ["choices"]:
            value = value["choices"]
        if isinstance(value, list):
            return value
    body = next(group for group in inside.groups() if group is not None)
    if quoted := re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", body):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in quoted]
    parts: list[object] = [part for part in re.split(r"\s*,\s*|(?<=[\d.])\s+", body.strip()) if part]
    return parts if len(parts) != 1 or body.isdecimal() else None  # `[unknown]` is a name


def _plain_numbers(names: dict[str, str | None], listed: set[str]) -> dict[str, str | None]:
    """Read a column of class numbers, which pandas writes as 1.0 when some are missing, and where -1 means none."""
    present = {name for name in names.values() if name and name not in DOUBTFUL_NAMES}
    plain: dict[str | None, str | None] = {name: _whole_number(name) for name in present}
    if not present or present <= listed or not all(plain.values()):
        return names
    is_class = "-1" in listed or (set(plain.values()) == {"-1", "1"} and not listed)
    plain |= {name: None for name, number in plain.items() if number == "-1" and not is_class}
    plain |= dict.fromkeys({"nan", "NaN"} - listed)
    return {value: plain.get(name, name) for value, name in names.items()}


def _whole_number(text: str) -> str | None:
    found = _WHOLE_NUMBER.fullmatch(text)
    if not found or found[1]:
        return found[1] if found else None
    return str(int(float(text))) if float(text).is_integer() else None  # as NumPy's `savetxt` writes it


def _named(names: dict[str, str | None], classes: ClassTable, known: Collection[str]) -> dict[str, str | None]:
    """Map a column of ids to the table's names, or check a column of names against them."""
    listed = set(classes.names.values())
    present = {value: name for value, name in names.items() if name and (name in listed or name not in DOUBTFUL_NAMES)}
    by_id = {value: classes.names.get(plain_id(name)) for value, name in present.items()}
    missing: dict[str, str | None] = dict.fromkeys(names)
    are_names = listed.issuperset(present.values())
    if all(by_id.values()):
        if are_names and by_id != present and not classes.has_ids:
            value = next(value for value in present if by_id[value] != present[value])
            raise LabelError(
                value,
                f"label {present[value]} could be the class of that name, or a number that stands for {by_id[value]}",
                f"If the labels are names, leave out --classes. If not, give {classes.origin} the columns id and name.",
            )
        first, *_, last = classes.names.values()
        if classes.may_have_header and not are_names and first not in known and last not in by_id.values():
            value = next(iter(present))
            raise LabelError(
                value,
                f"label {present[value]} is {by_id[value]} only if {first}, at the top of {classes.origin}, is a class",
                "If that line is a header, change it to `name`. If not, put a line `name` above it.",
            )
        return missing | by_id
    if are_names:
        return missing | present
    unlisted = [value for value, name in present.items() if name not in listed and not by_id[value]]
    if not unlisted:
        value = next(value for value, name in present.items() if name not in listed)
        raise LabelError(value, f"label {present[value]} is an id, and others are names", "Use one kind throughout.")
    refuse_multi_label(names, {*listed, *classes.names})
    hint = f"Its classes are: {listing(classes.names.values())}."
    if present[unlisted[0]].isdecimal() and not classes.has_ids:
        hint = "Numbers count its names from 0. For any other numbering, give it the columns id and name."
    problem = f"label {present[unlisted[0]]} is not one of the {len(listed):,} classes in {classes.origin}"
    raise LabelError(unlisted[0], problem, hint)
