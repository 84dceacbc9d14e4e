"""Labels that were written, selected or exchanged."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.formats import print_table
from nslabels.cli.render.images import add
from nslabels.cli.render.words import MAX_CLASSES, QUERY, Commands, near, percentages, with_interval

if TYPE_CHECKING:
    from nslabels.exchange.correct import Corrected
    from nslabels.exchange.export import Exported
    from nslabels.exchange.import_ import Imported
    from nslabels.selection.query import Selection
    from nslabels.vision.infer import Inferred


def infer(result: Inferred) -> Commands:
    if result.added:
        add(result.added)
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, top "
        f"{result.top_k} classes each ({(result.images - result.resumed) / result.seconds:,.0f} images/s on "
        f"{result.device} in {result.precision})."
    )
    return [QUERY]


def query(result: Selection) -> Commands:
    if result.explained:
        print(result.sql, end="")
        return []
    classes = result.classes
    if len(classes) > MAX_CLASSES:
        classes = classes.sort_by([("candidates", "descending")])
    print_table(with_interval(classes), most=MAX_CLASSES)
    if result.thresholds is not None:
        print("\nWith `conf > threshold` alone:")
        print_table(with_interval(percentages(result.thresholds, "coverage")))
        print()
    print(
        f"{result.candidates:,} of {result.pool:,} pool images in iteration {result.iteration} are candidates. "
        f"Left out beforehand: {result.leaks:,} copies of labelled, val or test images, "
        f"and {result.copies:,} copies within the pool."
    )
    size = f"{result.images:,} images, {result.samples:,} samples with repeats"
    if result.path is None:
        print(f"Dry run, so nothing was written. The manifest would have {size}.")
        return []
    print(f"Wrote manifest {result.manifest} to {near(result.path)}: {size}.")
    return [["train", near(result.path)]]


def imported(result: Imported) -> Commands:
    added = f" {result.added:,} of them are new to the pool." if result.added else ""
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, "
        f"over {result.classes:,} classes.{added}"
    )
    return [QUERY]


def correct(result: Corrected) -> Commands:
    print(
        f"Recorded {result.labeled:,} labels and {result.rejected:,} rejections, and took back {result.withdrawn:,} "
        f"earlier corrections. {result.unchanged:,} rows changed nothing."
    )
    return [["sql", "FROM corrections"], QUERY]


def export(result: Exported) -> Commands:
    print(f"Wrote {result.rows:,} rows to {near(result.path)}.")
    return []
