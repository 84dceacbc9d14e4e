"""Registering one source: syncing it, holding part of it out, and saying what became of it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nslabels.errors import counted, listing, require
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.sources import holdout
from nslabels.sources.contents import Inspector
from nslabels.sources.entries import Source
from nslabels.sources.metadata import Columns
from nslabels.sources.near_copies import find_near_copies
from nslabels.sources.sync import SourceSync
from nslabels.store import Store, failures, tables
from nslabels.store.connection import connect
from nslabels.store.images import SCHEMA, WITH_LABELS, Images
from nslabels.store.records import Grouping

# Each is what is counted, a verb that must agree with the count, and the rest of the notice.
_NOTES = {
    "moved": ("known image", "", "moved to {split}."),
    "relabeled": ("known image", "have", "a new true label."),
    "changed": ("file", "have", "changed since the last `add`. Each has a new id."),
    "uncorrected": ("changed file", "show", "another picture now, so people's earlier labels don't apply."),
    "overridden": ("image", "keep", "the label that `correct` gave, though this source gives another."),
    "stay_val": ("image", "stay", "in val. Only `nslabels release` takes an image out."),
    "stay_test": ("image", "stay", "in test. Only `nslabels release` takes an image out."),
    "stay_retired": ("image", "stay", "retired. Only `nslabels release` brings an image back."),
    "gone": ("file", "are", "no longer there, and will not be used."),
    "kept": ("image", "", "came from an earlier source of this name, and not from this one. The store keeps those."),
    "elsewhere": ("known image", "stay", "in the same split as before. Only --as moves an image."),
    "without_label": ("image", "have", "no label, and so can't serve as {split} examples."),
}

# Images whose content is also in another split, or under another class.
_OVERLAPS = """
WITH contents AS (
    SELECT count(*) FILTER (split = 'labeled' AND excluded = 'leak') AS kept_out,
           bool_or(split = 'val') AND bool_or(split = 'test') AS val_and_test,
           count(DISTINCT true_label) > 1 AS disputed
    FROM stored GROUP BY hash
)
SELECT sum(kept_out), count_if(val_and_test), count_if(disputed) FROM contents
"""
_OVERLAP_NOTES = (
    ("labelled image", "also in val or test, and so kept out of training."),
    ("val image", "also in test."),
    ("image", "in more than one class. Find such images by `hash` in `images`."),
)


@dataclass(frozen=True, kw_only=True)
class Added:
    """This says what became of a source's files."""

    store: str
    split: Split
    added: int  # new ids, for changed files too
    known: int
    moved: int
    changed: int
    gone: int
    failed: int
    held_out: int  # moved on to val by `val_fraction`
    ignored: dict[str, int]  # by extension
    notes: list[str]


def register(
    store: Store,
    source: Source,
    split: Split | None,
    reporter: Reporter,
    val_fraction: float | None = None,
    group: str | None = None,
    *,
    move_known: bool = True,
    inspector: Inspector | None = None,
) -> Added:
    """Add a source's images. Without `move_known`, `split` and the labels apply to new images only."""
    before = Images(store)
    column = None if group is None else _group_column(before, source, group)
    if val_fraction and column is None:  # holding out across groups would bar all the rest of them
        present = Columns(before.schema, source.metadata).names.values()
        column = next((grouping.column for grouping in store.catalog.all(Grouping) if grouping.column in present), None)
    for text in source.notes:
        reporter.note(text)
    sync = SourceSync(store, source, split, reporter, move_known=move_known)
    with Inspector() as own:
        sync.run(inspector or own)
    counts = sync.counts
    if split == "test" and 0 < counts["stay_val"] == len(sync.ids):  # a command that asks for just that
        holdout.move_val_to_test(store, sync.ids)
        counts["moved"] += counts.pop("known", 0)
        del counts["stay_val"]
    if val_fraction:
        del counts["stay_val"]
    _note_outcome(store, sync, split, reporter)

    held_out = 0
    if Images(store).count:
        if val_fraction:
            held_out = holdout.hold_out(store, sync.ids, val_fraction, column, before.count, reporter)
        if column:
            holdout.keep_groups_apart(store, column)
        find_near_copies(store, reporter)
        images = Images(store)
        holdout.note_groups(images, reporter)
        if split is None and (leaks := _leaks_among(images, sync.ids[sync.ids >= before.count])):
            reporter.note(
                f"{counted(leaks, 'new pool image', 'have')} the content of labelled or held-out ones, "
                "and won't be selected."
            )
        if split in WITH_LABELS:
            _note_overlaps(images, reporter)
    return Added(
        store=store.path,
        split=split or "unlabeled",
        **{name: counts[name] for name in ("added", "known", "moved", "changed", "gone")},
        failed=len(sync.failed),
        held_out=held_out,
        ignored=dict(source.ignored),
        notes=reporter.notes,
    )


def _note_outcome(store: Store, sync: SourceSync, split: Split | None, reporter: Reporter) -> None:
    for name, (noun, verb, rest) in _NOTES.items():
        if sync.counts[name]:
            reporter.note(f"{counted(sync.counts[name], noun, verb)} {rest.format(split=split)}")
    if sync.former_names:
        today = {name: store.class_changes.current(name) for name in sorted(sync.former_names)}
        changes = (f"{name} is now {new}" if new else f"{name} is dropped" for name, new in today.items())
        reporter.note(f"`classes` has changed some of this source's classes: {listing(changes)}.")
    if sync.failed:
        reporter.note(failures.describe(sync.failed))


def _group_column(images: Images, source: Source, group: str) -> str:
    columns = Columns(images.schema, source.metadata)
    names: dict[str, str] = {name.lower(): name for name in columns.schema.names[len(SCHEMA) :]}
    names |= {theirs.lower(): ours for theirs, ours in columns.names.items()}
    require(
        group.lower() in names,
        f"There is no metadata column {group} to group by. "
        + (f"There are: {listing(names)}." if names else "Add the images from a list that has one."),
    )
    return names[group.lower()]


def _leaks_among(images: Images, ids: tables.Ids) -> int:
    return int(np.isin(images.ids("excluded = 'leak'"), ids).sum()) if len(ids) else 0


def _note_overlaps(images: Images, reporter: Reporter) -> None:
    rows = images.read(["hash", "split", "true_label", "excluded"], f"split IN {WITH_LABELS}")
    with connect() as db:
        db.register("stored", rows)
        for (noun, rest), count in zip(_OVERLAP_NOTES, db.execute(_OVERLAPS).fetchall()[0], strict=True):
            if count:
                reporter.note(f"{counted(count, noun, 'are')} {rest}")
    spellings = defaultdict(list)
    for name in sorted(rows["true_label"].unique().drop_null().to_pylist()):
        spellings[name.casefold().strip()].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        reporter.note(f"These count as different classes, though only case or spaces differ: {listing(alike)}.")
