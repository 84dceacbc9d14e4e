"""What `pick` chose and `audit` found."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, print_table, short_path, with_short_paths
from nslabels.errors import counted

if TYPE_CHECKING:
    from nslabels.active.audit import Audited
    from nslabels.active.pick import Picked

_PREVIEW = 10  # rows, when a file has them all


def pick(result: Picked) -> Commands:
    rows = result.images
    guesses = ["suggested", "conf"] if rows["suggested"].null_count < len(rows) else []
    if len(rows):
        print_table(with_short_paths(rows.select(["id", "path", *guesses]).slice(0, _PREVIEW if result.path else None)))
    pool = counted(result.pool, "undecided image")
    sampled = f"a random {result.considered:,} of " if result.considered < result.pool else ""
    print(f"Picked {len(rows):,} from {sampled}{pool}. The features are from {result.model}.")
    if not result.path:
        return [["label"]]
    print(f"Wrote them all to {short_path(result.path)}. Fill in its column `label`, or put true in `reject`.")
    return [["correct", short_path(result.path)]]


def audit(result: Audited) -> Commands:
    rows = result.issues
    if len(rows):
        print_table(with_short_paths(rows.slice(0, _PREVIEW if result.path else None)))
    others = len(rows) - result.likely_wrong
    rest = f", and {others:,} more may be" if others > 0 else ""
    wrong = "1 is" if result.likely_wrong == 1 else f"{result.likely_wrong:,} are"
    print(f"Of {result.checked:,} labels, {wrong} probably wrong{rest}. The features are from {result.model}.")
    if not len(rows):
        return [["run"]]
    if not result.path:
        return [["label"]]
    print(f"Wrote them all to {short_path(result.path)}. Change `label` where it is wrong, and leave the other rows.")
    return [["correct", short_path(result.path)]]
