"""What `add` and `retire` did."""

from __future__ import annotations

from typing import TYPE_CHECKING

import nslabels
from nslabels.cli.output import Commands, short_path
from nslabels.cli.render.inspection import next_step
from nslabels.errors import listing

if TYPE_CHECKING:
    from nslabels.sources.add import Added


def add(result: Added) -> Commands:
    parts = [f"Added {result.added:,} images to {short_path(result.store)} as {result.split}."]
    if result.held_out:
        parts.append(f"Held {result.held_out:,} out as val.")
    if result.known:
        parts.append(f"{result.known:,} were known already.")
    if result.failed:
        parts.append(f"{result.failed:,} failed.")
    if result.ignored:
        kinds = listing(f"{count:,} {kind}" for kind, count in result.ignored.items())
        parts.append(f"Ignored {sum(result.ignored.values()):,} other files: {kinds}.")
    print(" ".join(parts))
    status = nslabels.status(store=result.store)
    scorable = status.promoted and result.split in ("val", "test")
    following = ["eval", "--split", result.split] if scorable else next_step(status)
    return [["sql", "FROM failures"]] * bool(result.failed) + [following]
