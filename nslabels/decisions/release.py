"""`release`: the one way for images to leave val or test, come out of retirement, or stop counting as near-copies."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.decisions.record import clearances_for, withdrawals_for
from nslabels.errors import listing, require
from nslabels.options.decisions import Release, ReleaseOptions
from nslabels.progress import Reporter
from nslabels.sources.near_copies import find_near_copies
from nslabels.sources.retire import matching_images
from nslabels.store import Store, decisions
from nslabels.store.images import HELD_OUT, RETIRED, Images
from nslabels.store.revision import Revision, revise

_SET_ASIDE = "split IN ('val', 'test', 'retired') OR excluded IN ('near-copy', 'retired')"


@dataclass(frozen=True, kw_only=True)
class Released:
    released: int
    from_: Release
    dry_run: bool
    batch: int | None  # for `undo`
    notes: list[str]


def release(options: ReleaseOptions) -> Released:
    """Release the matching images, with their copies. They return to the labelled set if a source labelled them."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    rows = matching_images(Images(store), options.paths, options.where, _SET_ASIDE)
    states = pc.if_else(pc.is_in(rows["split"], pa.array([*HELD_OUT, RETIRED])), rows["split"], rows["excluded"])
    counts = {row["values"]: row["counts"] for row in pc.value_counts(states).to_pylist()}
    require(
        options.from_ or len(counts) < 2,
        f"The images that match are {listing(f'{count:,} {state}' for state, count in sorted(counts.items()))}. "
        "Say which to release with --from.",
    )
    state = options.from_ or next(iter(counts), None)
    require(
        state in counts,
        f"No {options.from_ or 'val, test, retired or near-copy'} image matches, so nothing was released. "
        "See the paths with `nslabels sql 'FROM images'`.",
    )
    assert state is not None
    ids = rows.filter(pc.equal(states, state))["id"].to_numpy()

    def plan(images: Images) -> Revision:
        if state == "near-copy":
            decided = clearances_for(images, ids)
        elif state == RETIRED:
            decided = withdrawals_for(images, ids, decisions.RETIRE)
        else:
            # A picture that is in both val and test stays in the one that was not named.
            holds = decisions.in_force(decisions.about(images, images.with_copies(ids, [])), decisions.HOLD_OUT)
            decided = decisions.undoing(holds.filter(pc.field("value") == state))
        return Revision(decided=[decided], command="release")

    batch = None
    if not options.dry_run:
        batch = revise(store, plan).batch
        find_near_copies(store, reporter)
    return Released(released=len(ids), from_=state, dry_run=options.dry_run, batch=batch, notes=reporter.notes)
