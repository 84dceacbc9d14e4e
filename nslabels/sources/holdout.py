"""Holding part of a labelled source out as val: the same share of each class, or whole groups."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import counted, listing
from nslabels.progress import Reporter
from nslabels.sources.near_copies import find_near_copies
from nslabels.store import Store, decisions, tables
from nslabels.store.connection import connect
from nslabels.store.groups import group_key
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.records import Grouping
from nslabels.store.revision import Revision, revise

Rows = list[dict[str, Any]]


def hold_out(
    store: Store, ids: tables.Ids, fraction: float, group: str | None, fresh_from: int, reporter: Reporter
) -> int:
    """Move labelled images among `ids` to val until it has `fraction` of them, and return how many moved.

    Those with ids from `fresh_from` go first, since no model has trained on them. Beyond that the choice follows
    content, so it is the same in any store.
    """
    chosen: Rows = []
    missed: list[str] = []

    def plan(images: Images) -> Revision:
        split = _StratifiedSplit(_candidates(images, ids, group), fraction)
        split.fill(fresh_from, by_group=group is not None)
        chosen[:] = split.chosen
        missed[:] = split.classes_without_val()
        rows = pa.Table.from_pylist(chosen, pa.schema({"id": pa.int64(), "hash": pa.string()})).sort_by("id")
        return Revision(decided=[decisions.new(decisions.HOLD_OUT, rows, value="val")], command="add")

    revise(store, plan)
    find_near_copies(store, reporter)
    if missed:
        why = f"no {group} that has them can be spared" if group else "they have too few images"
        reporter.note(f"{counted(len(missed), 'class', 'have')} no val image, since {why}: {listing(missed)}.")
    return len(chosen)


def _candidates(images: Images, ids: tables.Ids, group: str | None) -> Rows:
    """Return the images among `ids` that have a label and are not test images, each with the `unit` it moves in."""
    columns = ["id", "split", "true_label", "human_label", "hash", "excluded", *filter(None, [group])]
    with connect() as db:
        db.register("images", images.by_id.take(tables.distinct(ids), columns))
        found = db.sql(f"""
            SELECT id, hash, split = 'val' AS held, excluded, {group_key(group) if group else "hash"} AS unit,
                   if(split = 'unlabeled', human_label, true_label) AS label
            FROM images WHERE split IN ('labeled', 'val', 'unlabeled') AND label IS NOT NULL AND hash IS NOT NULL
                              AND (split <> 'unlabeled' OR excluded IS NULL OR excluded = 'group')""")
        return list(found.to_arrow_table().to_pylist())


class _StratifiedSplit:
    """This greedily moves whole units, which are groups or else the copies of one image, to val."""

    def __init__(self, rows: Rows, fraction: float) -> None:
        self._rows = rows
        self._wanted = {name: fraction * count for name, count in _class_counts(rows).items()}
        self._held = _class_counts(row for row in rows if row["held"])
        self._training = _class_counts(row for row in rows if not row["held"])
        self.chosen: Rows = []

    def fill(self, fresh_from: int, *, by_group: bool) -> None:
        units = defaultdict[Hashable, Rows](list)
        for row in self._rows:
            if not row["held"] and row["unit"] is not None and row["excluded"] in (None, "group"):
                units[row["unit"]].append(row)
        order = sorted(units.values(), key=lambda unit: (unit[0]["id"] < fresh_from, min(row["hash"] for row in unit)))

        # New images of val's own groups can be trained on by no one, so they join it.
        val_groups = {row["unit"] for row in self._rows if row["held"]} if by_group else set()
        free = []
        for unit in order:
            if unit[0]["unit"] in val_groups:
                self._move(unit)
            elif unit[0]["excluded"] is None:
                free.append(unit)
        for unit in free:
            if self._gain(unit) > 0:
                self._move(unit)
        if not self._held.total() and free and self._gain(best := max(free, key=self._gain)) > -np.inf:
            self._move(best)

    def classes_without_val(self) -> list[str]:
        return sorted(name for name in self._wanted if not self._held[name])

    def _move(self, unit: Rows) -> None:
        self.chosen.extend(unit)
        self._held.update(_class_counts(unit))
        self._training.subtract(_class_counts(unit))

    def _gain(self, unit: Rows) -> float:
        """Return how much nearer its share each class would be, if every class would still have images to train on."""
        counts = _class_counts(unit)
        if any(self._training[name] <= count for name, count in counts.items()):
            return -np.inf
        gaps = {name: self._held[name] - self._wanted[name] for name in counts}
        return sum(abs(gaps[name]) - abs(gaps[name] + count) for name, count in counts.items())


def move_val_to_test(store: Store, ids: tables.Ids) -> None:
    """Hold these val images out as test instead."""

    def plan(images: Images) -> Revision:
        named = images.by_id.take(ids, ["id", "hash"])
        holds = decisions.in_force(decisions.about(images, images.with_copies(ids, [])), decisions.HOLD_OUT)
        as_val = decisions.undoing(holds.filter(pc.field("value") == "val"))
        return Revision(decided=[as_val, decisions.new(decisions.HOLD_OUT, named, value="test")], command="add")

    revise(store, plan)


def keep_groups_apart(store: Store, column: str) -> None:
    """From now on, train on no image that shares this column's value with a val or test image."""
    if not store.catalog.find(Grouping, column):
        store.catalog.put(lambda: Grouping(column=column))
    revise(store, lambda _: Revision(regroup=True))


def note_groups(images: Images, reporter: Reporter) -> None:
    """Say how many images the held-out groups keep out of training, and how many can't be checked."""
    columns = [grouping.column for grouping in images.store.catalog.all(Grouping)]
    if columns and (kept := images.table.count_rows("excluded = 'group'")):
        reporter.note(
            f"{counted(kept, 'other image', 'share')} a held-out {' or '.join(columns)}. Such images are "
            "kept out of training."
        )
    for column in columns:
        if count := images.table.count_rows(f"(selectable OR ({TRAINABLE})) AND `{column}` IS NULL"):
            reporter.note(
                f"{counted(count, 'pool or labelled image', 'have')} no {column}, so those of a held-out "
                "one can't be kept out "
                "of training. Add a list that gives it."
            )


def _class_counts(rows: Iterable[dict[str, Any]]) -> Counter[str]:
    return Counter(row["label"] for row in rows)
