"""What `status` and `drift` found, and what `show`, `similar` and `report` wrote."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from nslabels.cli.output import (
    MAX_CLASSES,
    QUERY,
    Commands,
    describe_comparison,
    percentages,
    print_table,
    short_path,
    with_short_paths,
)
from nslabels.errors import counted

if TYPE_CHECKING:
    from nslabels.inspection.contact_sheet import Sheet
    from nslabels.inspection.drift import Drift, Trend
    from nslabels.inspection.report import Report
    from nslabels.inspection.status import Status


def drift(result: Drift | Trend) -> Commands:
    from nslabels.inspection.drift import Drift

    following: Commands = []
    if isinstance(result, Drift):
        following = _between(result)
    else:
        print_table(percentages(result.iterations, "flip_rate", "accuracy"))
    if len(result.restless):
        print("\nImages that keep flipping")
        print_table(result.restless, most=10)
        following.append(["show", "flips > 1", "--order", "flips"])
    print()
    return [*following, ["report"]]


def _between(result: Drift) -> Commands:
    sampled = f" on a sample of {result.tv_images:,}" if result.tv_images < result.images else ""
    print(
        f"From iteration {result.a} to {result.b}, {result.flipped:,} of {result.images:,} labels flipped "
        f"({result.flip_rate:.1%}). Mean confidence went from {result.conf_a:.3f} to {result.conf_b:.3f}, and the mean "
        f"total variation is {result.tv or 0:.3f}{sampled}."
    )
    if result.only_in_a or result.only_in_b:
        print(
            f"Not compared: {counted(result.only_in_a, 'image')} only in the first, "
            f"{result.only_in_b:,} only in the second."
        )
    if result.known:
        print(
            f"Of {counted(result.known, 'image')} with a true label, flips fixed {result.fixed:,} and "
            f"broke {result.broke:,}."
        )
    for title, table in (("Flows", result.flows), ("Classes", result.classes)):
        if len(table):
            print(f"\n{title}")
            print_table(table, most=15)
    return [["show", "label <> prev_label", "--iteration", str(result.b)]] if result.flipped else []


def show(result: Sheet) -> Commands:
    if result.path:
        print(f"Wrote {len(result.images):,} of {counted(result.matches, 'image')} to {short_path(result.path)}.")
    return []


def similar(result: Sheet) -> Commands:
    print_table(with_short_paths(result.images))
    return show(result)


def report(result: Report) -> Commands:
    if result.verdict:
        for comparison in result.verdict.comparisons:
            print(describe_comparison(comparison))
    print(f"Wrote {short_path(str(result.path))}. Open it in a browser. To correct a label, click its image and save.")
    return [["label"]]


def status(result: Status) -> Commands:
    print(f"Store {short_path(result.store)} (format {result.format}), {counted(len(result.classes), 'class')}")
    print("Images: " + ", ".join(f"{count:,} {split}" for split, count in result.images.items()))
    print(f"Labels to learn from, counting those from `label` and `correct`: {result.labels:,}")
    print(
        f"Kept out of training: {counted(result.leaks, 'leak')}, {counted(result.near_copies, 'near-copy')}, "
        f"{counted(result.copies, 'copy')}, {result.rejected:,} rejected, "
        f"{result.retired:,} retired. Failures: {result.failures:,}"
    )
    for title, table, columns in (
        ("Iterations", result.iterations, "iteration teacher images complete precision"),
        ("Manifests", result.manifests, "manifest iteration predicate rules balance images samples"),
        ("Models", result.models, "name architecture init manifest teacher val_accuracy promoted"),
    ):
        if len(table):
            print(f"\n{title}" + (f" (the last {MAX_CLASSES})" if len(table) > MAX_CLASSES else ""))
            print_table(table.select(columns.split()).slice(max(0, len(table) - MAX_CLASSES)))
    print()
    following = next_step(result)
    return [["report"], following] if _default_is_from_a_run(result) else [following]


def _default_is_from_a_run(result: Status) -> bool:
    return any(row["name"] == result.promoted and row["run"] for row in result.models.to_pylist())


def next_step(result: Status) -> list[str]:
    """Return the command that would take this store furthest."""
    labelled = [row for row in result.iterations.to_pylist() if row["complete"]]
    selections = [row for row in result.manifests.to_pylist() if not row["removed"]]
    if not result.promoted and not labelled:
        if result.labels:
            return ["run"] if result.images["unlabeled"] else ["add", "FOLDER"]
        return ["label"] if result.images["unlabeled"] else ["add", "FOLDER", "--as", "labeled"]
    if not result.images["unlabeled"]:
        return ["add", "FOLDER"]
    if _default_is_from_a_run(result):
        return ["run"]
    if result.promoted and result.promoted not in [row["teacher"] for row in labelled]:
        return ["infer"]
    if not selections or selections[-1]["iteration"] != labelled[-1]["iteration"]:
        return QUERY
    return ["train", short_path(os.path.join(result.store, f"{selections[-1]['table_name']}.lance"))]
