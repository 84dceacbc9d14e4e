"""Models' scores and robustness."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from nslabels.cli.output import MAX_CLASSES, Commands, describe_comparison, print_table
from nslabels.inspection.robustness import grids

if TYPE_CHECKING:
    from nslabels.trainer.run import Outcome
    from nslabels.vision.eval import Evaluation


def eval(result: Evaluation) -> Commands:
    print_scores(result)
    for grid in grids(result.robustness) if result.robustness is not None else []:
        print(f"\n{grid.title}")
        columns = zip(*([name, *cells] for name, cells in grid.rows), strict=True)
        print_table(pa.table(list(map(list, columns)), names=["", *grid.models]))
        print(grid.footnote)
    return [["status"]]


def print_scores(result: Evaluation | Outcome) -> None:
    first = result.models[0].classes
    if len(first) <= MAX_CLASSES and all(score.classes["label"] == first["label"] for score in result.models):
        recalls = [score.classes["recall"] for score in result.models]
        names = [f"recall of {score.name}" for score in result.models]
        print_table(pa.table([first["label"], first["n"], *recalls], names=["label", "n", *names]))
    for score in result.models:
        low, high = score.interval
        calibration = "" if score.calibration_error is None else f"; calibration error {score.calibration_error:.1%}"
        print(
            f"{score.name}: {score.accuracy:.1%} on {result.images:,} {result.split} images "
            f"(95% interval {low:.1%} to {high:.1%}{calibration})"
        )
    for comparison in result.comparisons:
        print(describe_comparison(comparison))
