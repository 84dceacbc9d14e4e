"""What `verify` found, and what `gc` removed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, print_table
from nslabels.errors import counted, listing

if TYPE_CHECKING:
    from nslabels.maintenance.gc import Collected
    from nslabels.maintenance.verify import Verified


def verify(result: Verified) -> Commands:
    print(f"Checked {listing(counted(count, what[:-1]) for what, count in result.checked.items() if count)}.")
    if result.ok:
        print("Nothing is damaged.")
    else:
        print_table(result.problems)
        print(
            f"Problems: {len(result.problems):,}. Restore those files from a copy. Or give up a lost iteration with "
            "`nslabels gc N --manifests --yes`, and a lost cache with `nslabels gc --yes`."
        )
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
