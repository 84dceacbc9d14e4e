"""Models' scores, robustness and predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from nslabels.cli.output import (
    MAX_CLASSES,
    MAX_ROWS,
    Commands,
    describe_comparison,
    percentages,
    print_table,
    short_path,
    with_short_paths,
)
from nslabels.errors import counted
from nslabels.inspection.robustness import grids

if TYPE_CHECKING:
    from nslabels.thresholds import Threshold
    from nslabels.trainer.run import Outcome
    from nslabels.vision.eval import Evaluation
    from nslabels.vision.predict import Predicted
    from nslabels.vision.scoring import Score

_MAX_MATRIX = 12  # classes
_WORST = 10
_TIMED_FROM = 100  # images


def eval(result: Evaluation) -> Commands:
    if not result.ok:
        return []
    for score in result.models:
        _print_classes(score)
    _print_summary(result)
    for grid in grids(result.robustness) if result.robustness is not None else []:
        print(f"\n{grid.title}")
        columns = zip(*([name, *cells] for name, cells in grid.rows), strict=True)
        print_table(pa.table(list(map(list, columns)), names=["", *grid.models]))
        print(grid.footnote)
    if result.split not in ("val", "test"):  # then nothing was stored, and there may be no store
        return []
    return [["sql", "FROM predictions WHERE NOT correct ORDER BY conf DESC"]]


def predict(result: Predicted) -> Commands:
    if result.rows is None:
        print_table(result.classes, MAX_CLASSES)
    else:
        shown = with_short_paths(result.rows.slice(0, MAX_ROWS))
        print_table(shown if result.failed else shown.drop_columns("error"))
        if len(shown) < len(result.rows):
            print(f"({len(shown)} of {len(result.rows):,} rows; --out FILE.csv writes them all)")
    images = counted(result.images, "image")
    speed = f"{result.images / result.seconds:,.0f} images/s " if result.images >= _TIMED_FROM else ""
    wrote = f" Wrote {short_path(result.out)}." if result.out else ""
    print(f"Classified {images} with {result.model} ({speed}on {result.device} in {result.precision}).{wrote}")
    if result.threshold and result.accepted is not None:
        print(f"Accepted {result.accepted:,}, and marked {result.images - result.accepted:,} for review.")
        print(describe_threshold(result.threshold))
    return []


def describe_threshold(threshold: Threshold) -> str:
    return (
        f"With {threshold.confidence:.0%} confidence, at least {100 * threshold.min_precision:g}% of the labels with "
        f"conf >= {threshold.conf:.6g} are right, on images like the held-out ones. Of those {threshold.images:,}, "
        f"{threshold.accepted:,} reach that threshold and {threshold.correct:,} of them are right."
    )


def print_scores(result: Evaluation | Outcome) -> None:
    """Print the models side by side: each class's recall, then their accuracies and comparisons."""
    first = result.models[0].classes
    if len(first) <= MAX_CLASSES and all(score.classes["label"] == first["label"] for score in result.models):
        recalls = [score.classes["recall"] for score in result.models]
        names = [f"recall of {score.name}" for score in result.models]
        print_table(percentages(pa.table([first["label"], first["n"], *recalls], ["label", "n", *names]), *names))
    _print_summary(result)


def _print_classes(score: Score) -> None:
    """Print precision, recall and F1 by class, and the confusion matrix. With many classes, print the worst of each."""
    rows = [row for row in score.classes.to_pylist() if row["f1"] is not None]
    columns = ["label", "n", "precision", "recall", "f1"]
    if len(rows) <= MAX_CLASSES:
        print(f"{score.name}, by class")
    else:
        print(f"{score.name}: the {_WORST} classes with the lowest F1 (--json has them all)")
        rows = sorted((row for row in rows if row["n"]), key=lambda row: row["f1"])[:_WORST]
    print_table(percentages(pa.Table.from_pylist(rows, score.classes.schema).select(columns), *columns[2:]))

    cells = score.confusion.to_pylist()
    names = [row["label"] for row in score.classes.to_pylist() if row["f1"] is not None]
    if len(names) <= _MAX_MATRIX:
        # Columns go by number, since names would make the matrix too wide for a terminal.
        counts = {(cell["true_label"], cell["label"]): cell["n"] for cell in cells}
        matrix = {"true class": [f"{number:>2} {name}" for number, name in enumerate(names, 1)]}
        for number, predicted in enumerate(names, 1):
            matrix[str(number)] = [counts.get((true, predicted), 0) for true in names]
        print("\nConfusion matrix, with a column for each predicted class")
        print_table(pa.table(matrix))
    elif mistakes := [cell for cell in cells if cell["true_label"] != cell["label"]]:
        print("\nThe commonest mistakes")
        print_table(pa.Table.from_pylist(sorted(mistakes, key=lambda cell: -cell["n"])[:_WORST]))
    print(f"Balanced accuracy {score.balanced_accuracy:.1%}; macro F1 {score.macro_f1:.1%}\n")


def _print_summary(result: Evaluation | Outcome) -> None:
    for score in result.models:
        low, high = score.interval
        calibration = "" if score.calibration_error is None else f"; calibration error {score.calibration_error:.1%}"
        print(
            f"{score.name}: {score.accuracy:.1%} on {counted(result.images, f'{result.split} image')} "
            f"(95% interval {low:.1%} to {high:.1%}{calibration})"
        )
    for comparison in result.comparisons:
        print(describe_comparison(comparison))
