"""Rows of the `robustness` relation as tables to read: one for each suite and set of images, models across."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from nslabels.errors import counted

_TITLES = {
    "corruptions": "Error under corruptions, the mean of 5 severities",
    "perturbations": "Flip probability under perturbations",
    "attack": "Accuracy under attack, by strength out of 255",
}
_MEANS = {"mce": "mCE", "mfr": "mFR"}


@dataclass(frozen=True, kw_only=True)
class Grid:
    """One suite's results on one set of images, as text."""

    title: str
    models: list[str]
    rows: list[tuple[str, list[str]]]
    footnote: str


def grids(table: pa.Table) -> list[Grid]:
    groups: dict[tuple[str, str, int, str | None], list[dict[str, Any]]] = defaultdict(list)
    for row in table.to_pylist():
        groups[row["suite"], row["data"], row["images"], row["reference"]].append(row)
    return [_grid(*key, rows) for key, rows in groups.items()]


def _grid(suite: str, data: str, images: int, reference: str | None, rows: list[dict[str, Any]]) -> Grid:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        measure, value, model = row["measure"], row["value"], row["model"]
        if measure in _MEANS:
            cells[_MEANS[measure]][model] = f"{value:.1f}"
        elif suite == "attack":
            cells["clean" if measure == "clean" else f"{measure.upper()} at {row['level']:g}"][model] = f"{value:.1%}"
        elif measure in ("error", "flip_probability") and row["level"] is None:
            cells[row["kind"]][model] = f"* {value:.1%}" if row["in_training_noise"] else f"{value:.1%}"
    models = list(dict.fromkeys(row["model"] for row in rows))
    remarks = []
    if reference:
        remarks.append(f"{reference} is 100, and lower is better.")
    if any(row["in_training_noise"] for row in rows):
        remarks.append("* The model's training noise has an op of this kind.")
    return Grid(
        title=f"{_TITLES[suite]} ({counted(images, 'image')} of {data})",
        models=models,
        rows=[(name, [by_model.get(model, "") for model in models]) for name, by_model in cells.items()],
        footnote=" ".join(remarks),
    )
