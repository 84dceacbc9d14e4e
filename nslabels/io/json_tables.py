"""The rows of a table that is kept as JSON: plain records, a mapping, Label Studio's export or COCO's annotations."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nslabels.errors import NslabelsError
from nslabels.io.text import InputFile

Record = dict[str, Any]


def read_records(file: InputFile) -> list[Record]:
    """Return one record for each row of a `.json` file."""
    try:
        return list(_records(file.read_json()))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise NslabelsError(
            f'{file.path} does not hold a table. It should be a list of objects, such as [{{"path": "a.jpg", '
            '"label": "cat"}], or an export of Label Studio or in COCO\'s format.'
        ) from None


def _records(value: Any) -> Iterator[Record]:
    if isinstance(value, list) and all(map(_is_task, value)):
        results = [result for task in value for each in task["annotations"] for result in each.get("result") or ()]
        questions = {result["from_name"] for result in results if _chosen(result)}
        for task in value:
            yield from _label_studio(task, one_question=len(questions) == 1)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str):
                yield {"path": item}
            elif isinstance(item, list):
                yield dict(zip(("path", "label"), item, strict=True))
            else:
                yield dict(item)
    elif {"images", "categories"} <= value.keys():
        yield from _coco(value)
    elif all(isinstance(column, dict) for column in value.values()):  # pandas' default: each column by row number
        for row in next(iter(value.values()), ()):
            yield {name: column[row] for name, column in value.items()}
    elif tables := [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]:
        (only,) = tables
        yield from _records(only)
    else:
        yield from ({"path": path, "label": label} for path, label in value.items())


def _is_task(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("data"), dict) and "annotations" in item


def _chosen(result: Record) -> list[str]:
    """Return the classes in one of Label Studio's results: its choices, its boxes' labels or its taxonomy's leaves."""
    chosen = result.get("value", {}).get(result.get("type"))
    if not isinstance(chosen, list) or result["type"] == "textarea":
        return []
    return [name[-1] if isinstance(name, list) else name for name in chosen]


def _label_studio(task: Record, *, one_question: bool) -> Iterator[Record]:
    """Yield a row for each annotation of a task, so that annotators who disagree are seen to."""
    annotations = [each for each in task["annotations"] if not each.get("was_cancelled") and each.get("result")]
    annotations = [each for each in annotations if each.get("ground_truth")] or annotations
    # A label that was imported with the task is not the annotator's.
    data = {f"imported_{name}" if name == "label" else name: value for name, value in task["data"].items()}
    for annotation in annotations:
        answers = defaultdict[str, list[str]](list)
        for result in annotation["result"]:
            if names := _chosen(result):
                answers[str(result["from_name"])] += names
        distinct = {name: list(dict.fromkeys(names)) for name, names in answers.items()}
        row = {name: names[0] if len(names) == 1 else names for name, names in distinct.items()}
        if one_question and row:
            row["label"] = next(iter(row.values()))
        yield data | row
    if not annotations:
        yield data


def _coco(dataset: Record) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in dataset["categories"]}
    labels = defaultdict[object, set[str]](set)
    for annotation in dataset.get("annotations", ()):
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    for image in dataset["images"]:
        found = sorted(labels[image["id"]])
        details = {name: value for name, value in image.items() if name not in ("id", "width", "height")}
        yield details | {"label": found[0] if len(found) == 1 else found or None}
