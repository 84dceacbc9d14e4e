"""`add`: register images."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nslabels.errors import listing, require
from nslabels.fs import Location
from nslabels.io.table_reader import read_classes
from nslabels.progress import Callback, Reporter
from nslabels.sources import holdout
from nslabels.sources.detect import open_source
from nslabels.sources.entries import ReadOptions, Source
from nslabels.sources.metadata import Columns
from nslabels.sources.sync import SourceSync
from nslabels.store import Store, failures, tables
from nslabels.store.connection import connect
from nslabels.store.images import SCHEMA, SPLITS, WITH_LABELS, Images, Split
from nslabels.store.records import Grouping

_NOTES = {
    "moved": "{n:,} known images moved to {split}.",
    "relabeled": "{n:,} known images have a new true label.",
    "changed": "{n:,} files have changed since they were added, and each has a new id.",
    "uncorrected": "{n:,} of the changed files had been corrected or rejected. That does not carry over to new bytes.",
    "overridden": "{n:,} images keep the label that `correct` gave them, though this source gives another.",
    "gone": "{n:,} files are no longer there, and their ids are no longer used.",
    "elsewhere": "{n:,} known images stay in their own splits. Only --as moves an image.",
    "without_label": "{n:,} images have no label, so they can't serve as {split} examples.",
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
    "{:,} labelled images are also val or test images, and are kept out of training.",
    "{:,} val images are also test images.",
    "{:,} images are in more than one class. Find them by `hash` in `images`.",
)


@dataclass(frozen=True, kw_only=True)
class Added:
    """What became of a source's files."""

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


def add(
    source: Location | Any,
    *,
    as_: Split | None = None,
    val_fraction: float | None = None,
    group: str | None = None,
    split: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: Location | None = None,
    root: Location | None = None,
    skip_missing: bool = False,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Added:
    """Register images. Only what is new is added.

    Args:
        source: A folder, here or on S3 (with one sub-folder for each class, if labelled); a CSV, TSV, JSON Lines or
            Parquet list of paths; a zip or tar file, or a folder of them; or a Hugging Face dataset: saved, as
            Parquet, by its name on the hub, or the object itself.
        as_: What the images are for. New images join the pool by default; known ones move only if this is given.
        val_fraction: The share of each class of a labelled source to hold out as val.
        group: A metadata column, such as `site`. Its values are held out whole, and from then on no image that
            shares a held-out one is trained on.
        split: Which split to read: of a dataset (a hub name needs it), of a list's `split` column, or of an archive.
        config: Which configuration of a dataset to read.
        streaming: Read a hub dataset as it arrives, without a copy in the library's cache.
        image_column: The column of images or paths, if there are several or it has an unusual name.
        label_column: The same for labels.
        classes: A file of class names, one on each line, for a source whose labels are numbers from 0.
        root: The folder that a list's relative paths start from. Default: the list's own.
        skip_missing: Record a list's missing files as failures, instead of refusing the list.
        store: The store's folder, which is made if need be. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(as_ in (None, *SPLITS), f"--as must be one of {listing(SPLITS)}, not {as_}.")
    if val_fraction is not None:
        require(0 < val_fraction < 1, f"--val-fraction must be between 0 and 1, not {val_fraction}.")
        require(as_ == "labeled", "--val-fraction holds out part of a labelled source: add --as labeled.")
    require(
        group is None or val_fraction or as_ in ("val", "test"),
        "--group says what to hold out whole: use it with --val-fraction, --as val or --as test.",
    )
    target = Store(store)
    require(
        not (as_ in WITH_LABELS and target.exists and target.header.demo),
        f"{target.path} holds the demo's digits. Delete it, or name another store with --store.",
    )
    reading = ReadOptions(
        needs_labels=as_ in WITH_LABELS,
        split=split,
        config=config,
        streaming=streaming,
        image_column=image_column,
        label_column=label_column,
        classes=None if classes is None else read_classes(classes),
        root=None if root is None else os.fspath(root),
        skip_missing=skip_missing,
    )
    found = open_source(source, reading, Path(target.path))
    return register(target, found, as_, Reporter(progress), val_fraction, group)


def register(
    store: Store,
    source: Source,
    split: Split | None,
    reporter: Reporter,
    val_fraction: float | None = None,
    group: str | None = None,
) -> Added:
    before = Images(store)
    column = None if group is None else _group_column(before, source, group)
    if val_fraction and column is None:  # holding out across groups would bar all the rest of them
        present = Columns(before.schema, source.metadata).names.values()
        column = next((grouping.column for grouping in store.catalog.all(Grouping) if grouping.column in present), None)
    for text in source.notes:
        reporter.note(text)
    registry = SourceSync(store, source, split, reporter, keep_val=bool(val_fraction))
    registry.run()
    counts, held_out = registry.counts, 0
    for name, text in _NOTES.items():
        if counts[name]:
            reporter.note(text.format(n=counts[name], split=split))
    if registry.failed:
        reporter.note(failures.describe(registry.failed))

    if Images(store).count:
        if val_fraction:
            held_out = holdout.hold_out(store, registry.ids, val_fraction, column, before.count, reporter)
        if column:
            holdout.keep_groups_apart(store, column)
        images = Images(store)
        holdout.note_groups(images, reporter)
        if split is None and (leaks := _leaks_among(images, registry.ids[registry.ids >= before.count])):
            reporter.note(
                f"{leaks:,} new pool images have the content of labelled or held-out ones, and won't be selected. "
                "If they are those images, moved, add them with --as."
            )
        if split in WITH_LABELS:
            _note_overlaps(images, reporter)
    return Added(
        store=store.path,
        split=split or "unlabeled",
        **{name: counts[name] for name in ("added", "known", "moved", "changed", "gone")},
        failed=len(registry.failed),
        held_out=held_out,
        ignored=dict(source.ignored),
        notes=reporter.notes,
    )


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
        for text, count in zip(_OVERLAP_NOTES, db.execute(_OVERLAPS).fetchall()[0], strict=True):
            if count:
                reporter.note(text.format(count))
    spellings = defaultdict(list)
    for name in sorted(rows["true_label"].unique().drop_null().to_pylist()):
        spellings[name.casefold().strip()].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        reporter.note(f"These count as different classes, though only case or spaces differ: {listing(alike)}.")
