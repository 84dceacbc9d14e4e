"""What `add` found and did."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

import nslabels
from nslabels.cli.output import MAX_ROWS, Commands, print_table, short_path
from nslabels.cli.render.inspection import next_step
from nslabels.errors import counted, listing, printable

if TYPE_CHECKING:
    from nslabels.sources.add import Added

_MAX_POOL_LABELS = 10


def add(result: Added) -> Commands:
    _print_classes(result)
    print(printable(" ".join(_summary(result))))
    if result.dry_run:
        return []
    status = nslabels.status(store=result.store)
    scorable = status.promoted and result.split in ("val", "test")
    following = ["eval", "--split", result.split] if scorable else next_step(status)
    return [["sql", "FROM failures"], following] if result.failed else [following]


def _print_classes(result: Added) -> None:
    classes = result.classes
    if not len(classes):
        print("Found no labels.")
        return
    only_pool = list(result.found) == ["unlabeled"]
    count = counted(len(classes), "class")
    print(f"Found {count}, kept only for inspection since this is the pool:" if only_pool else f"Found {count}:")
    examples = pa.array(map(short_path, classes["example"].to_pylist()), pa.string())
    shown = classes.drop_columns(["example"]).append_column("example", examples)
    print_table(shown, _MAX_POOL_LABELS if only_pool else MAX_ROWS)


def _summary(result: Added) -> list[str]:
    by_split = listing(f"{count:,} {split}" for split, count in result.found.items()) or "0"
    found = f"{by_split} {'image' if sum(result.found.values()) == 1 else 'images'}"
    if result.dry_run:
        parts = [f"Found {found}. This was a dry run, so nothing was written."]
    elif len(result.found) > 1:
        parts = [f"Found {found}, and added {result.added:,} to {short_path(result.store)}."]
    else:
        parts = [f"Added {counted(result.added, 'image')} to {short_path(result.store)} as {result.split}."]
    if result.held_out:
        parts.append(f"Held {result.held_out:,} out as val.")
    if result.known:
        parts.append(f"{counted(result.known, 'image', 'were')} known already.")
    if result.failed:
        parts.append(f"{result.failed:,} failed.")
    if result.ignored:
        kinds = listing(f"{count:,} {kind}" for kind, count in result.ignored.items())
        parts.append(f"Ignored {counted(sum(result.ignored.values()), 'other file')}: {kinds}.")
    return parts
