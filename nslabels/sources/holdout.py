"""Holding part of a labelled source out as val: the same share of each class, or whole groups."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from nslabels.errors import listing
from nslabels.progress import Reporter
from nslabels.store import Store, tables
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.records import Grouping
from nslabels.store.revision import edit

Rows = list[dict[str, Any]]


def hold_out(
    store: Store, ids: tables.Ids, fraction: float, group: str | None, fresh_from: int, reporter: Reporter
) -> int:
    """Move images among `ids` to val until it has `fraction` of them, and return how many moved.

    Those with ids from `fresh_from` go first, since no model has trained on them. Beyond that the choice follows
    content, so it is the same in any store.
    """
    images = Images(store)
    rows = images.by_id.take(ids, ["id", "split", "true_label", "hash", "excluded", *filter(None, [group])])
    usable = [row for row in rows.to_pylist() if row["split"] in ("labeled", "val")]
    wanted = {name: fraction * count for name, count in _classes(usable).items()}
    held = _classes(row for row in usable if row["split"] == "val")

    # A unit moves whole: a group, or else the copies of one image.
    units = defaultdict[Hashable, Rows](list)
    for row in usable:
        if row["split"] == "labeled" and row["excluded"] in (None, "group"):
            units[row[group or "hash"]].append(row)
    units.pop(None, None)
    order = sorted(units.values(), key=lambda unit: (unit[0]["id"] < fresh_from, min(row["hash"] for row in unit)))
    training = _classes(row for row in usable if row["split"] == "labeled")
    chosen: Rows = []

    def move(unit: Rows) -> None:
        chosen.extend(unit)
        held.update(_classes(unit))
        training.subtract(_classes(unit))

    def gain(unit: Rows) -> float:
        """How much nearer its share each class would be, if every class would still have images to train on."""
        counts = _classes(unit)
        if any(training[name] <= count for name, count in counts.items()):
            return -np.inf
        return sum(abs(held[c] - wanted[c]) - abs(held[c] + n - wanted[c]) for c, n in counts.items())

    # What belongs with val goes first: new images of its groups, and images that were in it under another id.
    ours = {row[group] for row in usable if row["split"] == "val"} if group else set()
    former = set(images.read(["hash"], "last_split = 'val'")["hash"].to_pylist())
    free = []
    for unit in order:
        if unit[0][group or "hash"] in ours or any(row["hash"] in former for row in unit):
            move(unit)
        elif unit[0]["excluded"] is None:
            free.append(unit)
    for unit in free:
        if gain(unit) > 0:
            move(unit)
    if not held.total() and free and gain(best := max(free, key=gain)) > -np.inf:
        move(best)
    if chosen:
        edit(images, np.array([row["id"] for row in chosen]), split="val")
    if missed := sorted(name for name in wanted if not held[name]):
        why = f"no {group} that has them can be spared" if group else "they have too few images"
        reporter.note(f"{len(missed):,} classes have no val image, since {why}: {listing(missed)}.")
    return len(chosen)


def keep_groups_apart(store: Store, column: str) -> None:
    """From now on, no image that shares this column's value with a val or test image is trained on."""
    if not store.catalog.find(Grouping, column):
        store.catalog.put(lambda: Grouping(column=column))
    edit(Images(store), np.empty(0, np.int64))


def note_groups(images: Images, reporter: Reporter) -> None:
    columns = [grouping.column for grouping in images.store.catalog.all(Grouping)]
    if columns and (kept := images.table.count_rows("excluded = 'group'")):
        reporter.note(f"{kept:,} other images share a held-out {' or '.join(columns)}, and are kept out of training.")
    for column in columns:
        if count := images.table.count_rows(f"(selectable OR ({TRAINABLE})) AND `{column}` IS NULL"):
            reporter.note(
                f"{count:,} pool or labelled images have no {column}, so those of a held-out one can't be kept out "
                "of training. Add a list that gives it."
            )


def _classes(rows: Iterable[dict[str, Any]]) -> Counter[str]:
    return Counter(row["true_label"] for row in rows)
