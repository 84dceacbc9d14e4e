"""The report's classes, worst first, and its confusion matrix with the images behind each cell."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nslabels.errors import counted
from nslabels.inspection.gallery import Group, Strip
from nslabels.inspection.report_verdict import SPLITS, StoredPredictions
from nslabels.inspection.short_names import short_names
from nslabels.store import tables
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

MAX_MATRIX = 20  # classes
_THUMBNAILS = 1000  # behind all the cells
_MAX_IN_CELL = 24
_MAX_RIGHT_IN_CELL = 6


@dataclass(frozen=True)
class Scored:
    """One model's predictions on held-out images."""

    model: str
    split: str
    rows: pa.Table  # id, label, conf, true_label, correct

    @property
    def accuracy(self) -> float:
        return float(self.rows["correct"].to_numpy().mean())


@dataclass(frozen=True, kw_only=True)
class ClassRow:
    name: str
    labeled: int
    pool: int  # images that the newest iteration puts in it
    conf: float | None  # their mean
    held_out: int
    recall: float | None
    precision: float | None
    f1: float | None
    mistaken_for: str | None  # the commonest wrong answer
    mistakes: int  # that gave it


@dataclass(frozen=True)
class Cell:
    count: int
    share: float  # of its row
    group: Group | None


@dataclass(frozen=True)
class Confusion:
    """True classes down and predicted ones across. If some classes are left out, a last column has them all."""

    names: list[str]
    short_names: list[str]
    cells: list[list[Cell]]

    @property
    def groups(self) -> list[Group]:
        return [cell.group for row in self.cells for cell in row if cell.group]


def iteration_on_val(stored: StoredPredictions, iteration: Iteration) -> Scored | None:
    """Return an iteration's labels of the val images, if it has any."""
    store = stored.images.store
    val = stored.images.with_labels("val")
    labels = tables.ById(open_labels(store, iteration)).take(val["id"].to_numpy(), ["label_id", "conf"])
    names = pa.array(store.class_changes.aliases.get(name, name) for name in store.classes(iteration.classes))
    rows = val.append_column("label", names.take(labels["label_id"])).append_column("conf", labels["conf"]).drop_null()
    correct = rows["label"].to_numpy() == rows["true_label"].to_numpy()
    return Scored(iteration.teacher, "val", rows.append_column("correct", [correct])) if len(rows) else None


def best_scored(stored: StoredPredictions, iteration: Iteration) -> Scored | None:
    """Return the predictions of the model that commands use or, if it has none, of the iteration's teacher."""
    models = [(iteration.teacher, iteration.teacher_digest)] if iteration.teacher_digest else []
    if promoted := stored.images.store.promoted_model():
        models.insert(0, (promoted.name, promoted.digest))
    for name, digest in models:
        for split in SPLITS:
            if rows := stored.of(digest, split):
                return Scored(name, split, rows)
    return iteration_on_val(stored, iteration)


def class_rows(pool: pa.Table, labeled: Counter[str], scored: Scored | None) -> list[ClassRow]:
    """Return the classes by their F1 score, the worst first, and then the unscored ones by their mean confidence.

    `pool` has each class's `label`, number of `pool` images and mean `conf`.
    """
    in_pool = {row["label"]: row for row in pool.to_pylist()}
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    predicted: Counter[str] = Counter()
    for row in scored.rows.to_pylist() if scored else []:
        answers[row["true_label"]][row["label"]] += 1
        predicted[row["label"]] += 1

    def class_row(name: str) -> ClassRow:
        wrong = answers[name].copy()
        right = wrong.pop(name, 0)
        held_out = answers[name].total()
        mistaken_for, mistakes = wrong.most_common(1)[0] if wrong else (None, 0)
        return ClassRow(
            name=name,
            labeled=labeled[name],
            pool=in_pool[name]["pool"] if name in in_pool else 0,
            conf=in_pool[name]["conf"] if name in in_pool else None,
            held_out=held_out,
            recall=right / held_out if held_out else None,
            precision=right / predicted[name] if predicted[name] else None,
            f1=2 * right / (held_out + predicted[name]) if held_out else None,
            mistaken_for=mistaken_for,
            mistakes=mistakes,
        )

    rows = map(class_row, {*in_pool, *labeled, *answers, *predicted})
    return sorted(rows, key=lambda row: (row.f1 is None, row.f1 or 0, not row.pool, row.conf or 0, row.name))


def confusion(scored: Scored, classes: list[ClassRow]) -> Confusion:
    """Return the confusion matrix of the first of `classes`."""
    involved = [row.name for row in classes if row.held_out or row.precision is not None]
    names = involved[:MAX_MATRIX]
    index = {name: position for position, name in enumerate(names)}
    columns = names if len(names) == len(involved) else [*names, "other classes"]
    by_cell = defaultdict(list)
    for row in scored.rows.sort_by([("conf", "descending"), ("id", "ascending")]).to_pylist():
        if row["true_label"] in index:
            by_cell[index[row["true_label"]], index.get(row["label"], len(names))].append(row)
    in_cell = int(np.clip(_THUMBNAILS // len(by_cell), 1, _MAX_IN_CELL))
    totals = {row.name: row.held_out for row in classes}

    def cell(truth: int, answer: int) -> Cell:
        rows = by_cell.get((truth, answer))
        if not rows:
            return Cell(0, 0, None)
        if truth == answer:
            title = f"{names[truth]}, answered rightly"
            shown = rows[::-1][: min(in_cell, _MAX_RIGHT_IN_CELL)]
        else:
            title = f"{names[truth]}, taken for {columns[answer]}"
            shown = rows[:in_cell]
        strip = Strip(
            title=f"{len(shown):,} of {counted(len(rows), f'{scored.split} image')} as {scored.model} answered, "
            f"the {'least sure' if truth == answer else 'surest'} first",
            ids=[row["id"] for row in shown],
            predictions=[(row["label"], round(row["conf"], 3)) for row in shown],
        )
        section = f"The confusion matrix, on {scored.split}"
        group = Group(key=f"cell-{truth}-{answer}", title=f"{title} ({len(rows):,})", section=section, strips=[strip])
        return Cell(len(rows), len(rows) / totals[names[truth]], group)

    cells = [[cell(truth, answer) for answer in range(len(columns))] for truth in range(len(names))]
    return Confusion(columns, short_names(columns, 18), cells)
