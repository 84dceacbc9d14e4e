"""Files that each describe one image: WebDataset's `.cls` and `.json`, and Pascal VOC's, YOLO's and labelme's boxes."""

import re
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

from nslabels.io.labels import LABEL_COLUMNS, label_text
from nslabels.io.text import parse_json
from nslabels.sources.metadata import JSON_TYPES

SUFFIXES = (".cls", ".json", ".xml", ".txt")
_YOLO_LINE = re.compile(r"(\d+)(?:\s+[-\d.eE]+){4,}")


def read_fields(suffix: str, data: bytes) -> dict[str, Any]:
    """Return what a file with this suffix says of its image. Raises ValueError."""
    if suffix == "xml":
        try:
            names = ElementTree.fromstring(data).findall("object/name")
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(str(error)) from None
        return _label_of_boxes((name.text or "").strip() for name in names)
    if suffix == "json":
        found = parse_json(data)
        if not isinstance(found, dict):
            return {}
        if isinstance(shapes := found.get("shapes"), list):
            return _label_of_boxes(str(shape.get("label", "")) for shape in shapes if isinstance(shape, dict))
        return found
    text = data.decode("utf-8-sig").strip()
    boxes = [_YOLO_LINE.fullmatch(line.strip()) for line in text.splitlines()]
    if suffix == "txt" and all(boxes):
        return _label_of_boxes(box[1] for box in boxes if box)
    return {suffix: text}


def label_and_metadata(fields: dict[str, Any], label_column: str | None) -> tuple[str | None, dict[str, Any]]:
    """Return an image's label as it is written, and its other fields that hold a single value."""
    names = [label_column] if label_column else ["cls", *LABEL_COLUMNS]
    column = next((name for name in names if name in fields), None)
    others = {_valid(name): _stored(value) for name, value in fields.items() if name != column}
    try:
        label = label_text(fields[column]) if column else None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return label and _valid(label), {name: value for name, value in others.items() if type(value) in JSON_TYPES}


def _label_of_boxes(names: Iterable[str]) -> dict[str, Any]:
    distinct = sorted(set(filter(None, names)))
    return {"label": distinct[0] if len(distinct) == 1 else distinct} if distinct else {}


def _stored(value: object) -> object:
    if type(value) is int and abs(value) >= 10**18:  # too long for 64 bits, as a hash is
        return str(value)
    return _valid(value) if isinstance(value, str) else value


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # JSON allows half a surrogate pair
