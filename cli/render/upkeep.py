"""The state of the store."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from nslabels.cli.formats import print_table
from nslabels.cli.render.words import MAX_CLASSES, QUERY, Commands, near

if TYPE_CHECKING:
    from nslabels.inspection.status import Status
    from nslabels.maintenance.gc import Collected
    from nslabels.maintenance.verify import Verified


def status(result: Status) -> Commands:
    print(f"Store {near(result.store)} (format {result.format}), {len(result.classes):,} classes")
    print("Images: " + ", ".join(f"{count:,} {split}" for split, count in result.images.items()))
    print(
        f"Kept out of training: {result.leaks:,} leaks, {result.near_copies:,} near-copies, "
        f"{result.copies:,} copies, {result.rejected:,} rejected, "
        f"{result.retired:,} retired. Failures: {result.failures:,}"
    )
    for title, table, columns in (
        ("Iterations", result.iterations, "iteration teacher images complete precision"),
        ("Manifests", result.manifests, "manifest iteration predicate balance images samples"),
        ("Models", result.models, "name architecture init manifest teacher val_accuracy promoted"),
    ):
        if len(table):
            print(f"\n{title}" + (f" (the last {MAX_CLASSES})" if len(table) > MAX_CLASSES else ""))
            print_table(table.select(columns.split()).slice(max(0, len(table) - MAX_CLASSES)))
    print()
    return [next_step(result)]


def next_step(result: Status) -> list[str]:
    labelled = [row for row in result.iterations.to_pylist() if row["complete"]]
    selections = [row for row in result.manifests.to_pylist() if not row["removed"]]
    if not result.promoted and not labelled:
        if result.images["labeled"]:
            return ["run"] if result.images["unlabeled"] else ["add", "POOL"]
        return ["add", "FOLDER", "--as", "labeled"]
    if not result.images["unlabeled"]:
        return ["add", "POOL"]
    if result.promoted and result.promoted not in [row["teacher"] for row in labelled]:
        return ["infer"]
    if not selections or selections[-1]["iteration"] != labelled[-1]["iteration"]:
        return QUERY
    return ["train", near(os.path.join(result.store, f"{selections[-1]['table_name']}.lance"))]


def verify(result: Verified) -> Commands:
    print("Checked " + ", ".join(f"{count:,} {what}" for what, count in result.checked.items() if count) + ".")
    if result.ok:
        print("Nothing is damaged.")
    else:
        print_table(result.problems)
        print(f"Found {len(result.problems):,} problems. Restore those files from a copy, or make them again.")
    return []


def gc(result: Collected) -> Commands:
    if len(result.items):
        print_table(result.items)
        size = f"{result.bytes / 1e6:,.1f} MB"
        print(
            f"Removed these: {size}." if result.removed else f"Nothing was removed. With --yes, these {size} would be."
        )
    else:
        print("There is nothing to remove.")
    for reason in result.kept:
        print(f"Kept {reason}")
    return []
