"""Recording decisions by image id. Each call is one batch, whose number it returns, or None if it changed nothing."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import listing, require
from nslabels.io.cells import CONTROL, class_name
from nslabels.progress import Reporter
from nslabels.sources.lazy import read_unread
from nslabels.sources.near_copies import find_near_copies
from nslabels.sources.resaves import thumbnails
from nslabels.store import Store, decisions, is_unicode, tables
from nslabels.store.images import GONE, HELD_OUT, Images
from nslabels.store.revision import Revision, revise

ImageIds = Sequence[int] | tables.Ids
MAX_THUMBNAILS = 10_000  # in a batch: more labels than that are a program's, and would take long to decode


def label(
    store: Store,
    ids: ImageIds,
    labels: str | Sequence[str],
    *,
    hold_out: Literal["val", "test"] | None = None,
    command: str = "label",
    search: bool = True,
) -> int | None:
    """Give each image its label, or all of them one, and perhaps hold them out. One that is held out stays where it is.

    A label that an image has already is recorded all the same, as a confirmation. Without `search`, near-copies of the
    newly held-out images are left for the next `query` or training to find.
    """
    wanted = _checked_ids(Images(store), ids)
    names = [labels] * len(wanted) if isinstance(labels, str) else list(labels)
    require(len(names) == len(wanted), f"Give one label for each image, not {len(names):,} for {len(wanted):,}.")
    require(hold_out in (None, *HELD_OUT), f"Images are held out as val or test, not {hold_out}.")
    if hold_out:  # its copies can be kept out only once its content is known
        read_unread(store, wanted, Reporter())

    def plan(images: Images) -> Revision:
        known = known_classes(images, names)
        unknown = sorted(set(names) - known.keys())
        require(not unknown, f"There is no class {listing(unknown)}. {class_hint(images)}")
        decided = [labels_for(images, wanted, pa.array([known[name] for name in names], pa.string()))]
        if hold_out:
            rows = images.by_id.take(tables.distinct(wanted), ["id", "hash"])
            held = images.with_copies(wanted, ["split"]).filter(pc.field("split").isin(HELD_OUT))["hash"]
            free = rows.filter(pc.invert(pc.is_in(rows["hash"], held.combine_chunks(), skip_nulls=True)))
            decided.append(decisions.new(decisions.HOLD_OUT, free, value=hold_out))
        return Revision(decided=decided, command=command)

    batch = revise(store, plan).batch if len(wanted) else None
    if hold_out and search:
        find_near_copies(store, Reporter())
    return batch


def reject(store: Store, ids: ImageIds, *, command: str = "label") -> int | None:
    """Keep images out of training and evaluation, until they are given a label."""
    wanted = _checked_ids(Images(store), ids)
    return revise(store, lambda images: Revision(decided=[rejections_for(images, wanted)], command=command)).batch


def withdraw(store: Store, ids: ImageIds, *, command: str = "label") -> int | None:
    """Take back every label and rejection of these images. Those that are held out stay so."""
    wanted = _checked_ids(Images(store), ids)

    def plan(images: Images) -> Revision:
        return Revision(decided=[withdrawals_for(images, wanted, *decisions.CORRECTIONS)], command=command)

    return revise(store, plan).batch


def history(images: Images, ids: ImageIds) -> pa.Table:
    """Return the rows of the relation `decisions` that are about these images or their copies, oldest first."""
    return decisions.relation(images, images.with_copies(_checked_ids(images, ids), []))


def labels_for(images: Images, ids: tables.Ids, labels: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return the decisions that give these images these labels."""
    rows = images.by_id.take(ids, ["id", "hash", "blobs"])
    # Only a file of its own can be saved again.
    is_file = pc.and_(rows["hash"].is_valid(), rows["blobs"].is_null()).to_numpy()
    pictured = ids[is_file] if is_file.sum() <= MAX_THUMBNAILS else ids[:0]
    pictures = thumbnails(images, pictured).take(pc.index_in(rows["id"], pa.array(pictured)))
    return decisions.new(decisions.LABEL, rows, label=labels, thumbnail=pictures)


def rejections_for(images: Images, ids: tables.Ids) -> pa.Table:
    return decisions.new(decisions.REJECT, images.by_id.take(ids, ["id", "hash"]))


def withdrawals_for(images: Images, ids: tables.Ids, *actions: str) -> pa.Table:
    """Return the rows that undo all such decisions about the contents of these images."""
    if not len(ids):
        return decisions.SCHEMA.empty_table()
    return decisions.undoing(decisions.in_force(decisions.about(images, images.with_copies(ids, [])), *actions))


def clearances_for(images: Images, ids: tables.Ids) -> pa.Table:
    """Return the decisions that these near-copies are not copies of the images that they were matched with."""
    rows = images.with_copies(ids, ["_twin"]).filter(pc.field("_twin").is_valid())
    twins = images.by_id.take(rows["_twin"].to_numpy(), ["hash"])["hash"]
    return decisions.new(decisions.NOT_A_COPY, rows, value=twins)


def known_classes(images: Images, names: Iterable[str]) -> dict[str, str]:
    """Return today's class for each of `names` that means one. A store with no classes takes any name as new."""
    changes = images.store.class_changes
    today = {name: changes.current(name) for name in set(names)}
    classes = images.declared_classes()
    if not set(today.values()) <= set(classes):
        classes = images.classes()
    if not classes:
        return {name: checked_name(new) for name, new in today.items() if new is not None}
    existing = set(classes)
    return {name: new for name, new in today.items() if new is not None and new in existing}


def class_hint(images: Images) -> str:
    return f"The classes are: {listing(images.classes())}. `nslabels classes add NAME` makes a new one."


def checked_name(text: str) -> str:
    """Return a new class's name as the store spells it."""
    require(
        is_unicode(text) and not CONTROL.search(text), f"The name {text!a} has a character that a class can't have."
    )
    name = class_name(text).strip()
    require(name, "A class's name can't be empty.")
    return name


def _checked_ids(images: Images, ids: ImageIds) -> tables.Ids:
    given = np.asarray(ids)
    require(given.ndim == 1 and (given.dtype.kind in "iu" or not len(given)), "Give a list of image ids.")
    wanted = given.astype(np.int64)
    splits = images.by_id.take(wanted, ["split"])["split"].fill_null(GONE)
    missing = wanted[pc.equal(splits, GONE).to_numpy()]
    require(not len(missing), f"The store has no image {listing(missing)}, or its file has changed or gone.")
    return wanted
