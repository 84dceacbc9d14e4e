"""Drift, contact sheets and the report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.formats import print_table
from nslabels.cli.render.words import Commands, near, percentages, points

if TYPE_CHECKING:
    from nslabels.inspection.contact_sheet import Sheet
    from nslabels.inspection.drift import Drift, Trend
    from nslabels.inspection.report import Report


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
    sampled = f" on a sample of {result.tv_images:,}" * (result.tv_images < result.images)
    print(
        f"From iteration {result.a} to {result.b}, {result.flipped:,} of {result.images:,} labels flipped "
        f"({result.flip_rate:.1%}). Mean confidence went from {result.conf_a:.3f} to {result.conf_b:.3f}, and the mean "
        f"total variation is {result.tv or 0:.3f}{sampled}."
    )
    if result.only_in_a or result.only_in_b:
        print(f"Not compared: {result.only_in_a:,} images only in the first, {result.only_in_b:,} only in the second.")
    if result.known:
        print(f"Of {result.known:,} images with a true label, flips fixed {result.fixed:,} and broke {result.broke:,}.")
    for title, table in (("Flows", result.flows), ("Classes", result.classes)):
        if len(table):
            print(f"\n{title}")
            print_table(table, most=15)
    return [["show", "label <> prev_label", "--iteration", str(result.b)]] if result.flipped else []


def sheet(result: Sheet) -> Commands:
    if result.path:
        print(f"Wrote {len(result.images):,} of {result.matches:,} images to {near(result.path)}.")
    return [["correct", "corrections.csv"]] if result.path and result.path.endswith(".html") else []


def similar(result: Sheet) -> Commands:
    print_table(result.images)
    return sheet(result)


def report(result: Report) -> Commands:
    if result.verdict:
        for comparison in filter(None, [result.verdict.comparison, result.verdict.against_control]):
            print(points(comparison))
    print(f"Wrote {near(str(result.path))}. Open it in a browser; to correct a label, click its image and then save.")
    return [["correct", "corrections.csv"]]
