"""`add`: register images."""

import os
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from nslabels.errors import counted, listing, require
from nslabels.io.class_files import read_class_table
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import Location
from nslabels.options.images import AddOptions, Split
from nslabels.progress import Callback, Notice, Progress, Reporter
from nslabels.sources import register as registering
from nslabels.sources.contents import Inspector
from nslabels.sources.detect import open_sources
from nslabels.sources.entries import ReadOptions, Source
from nslabels.sources.found_classes import ClassTally, StoreClasses
from nslabels.sources.ranks import on_every_rank
from nslabels.sources.register import register
from nslabels.store import Store
from nslabels.store.images import WITH_LABELS

__all__ = ["Added", "add", "add_to_pool", "register"]


@dataclass(frozen=True, kw_only=True)
class Added(registering.Added, NotebookDisplay):
    """What a source holds, and what became of its files. In a dry run the counts of that are 0."""

    found: dict[str, int]  # the source's images, by the split that they are for
    classes: pa.Table  # `label`, its number of images in each of those splits, and an `example`
    dry_run: bool


def add(options: AddOptions) -> Added:
    """Register images. Only what is new is added."""
    return on_every_rank(partial(_add, options, by_split=options.as_ in (None, "labeled")))


def add_to_pool(source: Any, store: Location | None, progress: Callback | None) -> Added:
    """Register a source's new images as pool images, even if it is a dataset's root. Known ones stay as they are."""
    return _add(AddOptions(source, store=store, progress=progress), None, by_split=False)


def _add(options: AddOptions, inspector: Inspector | None, *, by_split: bool) -> Added:
    store = Store(options.store)
    stored = StoreClasses(store)
    reading = _read_options(options, stored, by_split)
    sources = open_sources(options.source, reading, Path(store.path))
    _check(store, options, sources, stored)
    reporter = Reporter(options.progress)
    tally = ClassTally(stored)
    results = []

    def report_once(event: Progress | Notice) -> None:
        if not (isinstance(event, Notice) and event.text in reporter.notes):
            reporter(event)

    for source in sources:
        split = source.split or options.as_
        source = tally.counting(source, split or "unlabeled")
        if options.dry_run:
            _look_through(source, Reporter(report_once))
        else:
            results.append(_register(store, source, split, options, Reporter(report_once), inspector))
    for text in tally.remarks(store, reading.classes, written=not options.dry_run):
        reporter.note(text)

    counted = [field.name for field in fields(registering.Added) if field.type is int]
    counts: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in counted}
    return Added(
        store=store.path,
        split="labeled" if sources[0].split else options.as_ or "unlabeled",
        **counts,
        ignored=dict(sum((source.ignored for source in sources), Counter[str]())),
        notes=reporter.notes,
        found=tally.found,
        classes=tally.table(),
        dry_run=options.dry_run,
    )


def _read_options(options: AddOptions, stored: StoreClasses, by_split: bool) -> ReadOptions:
    return ReadOptions(
        needs_labels=options.as_ in WITH_LABELS,
        by_split=by_split,
        known_classes=stored.names,
        split=options.split,
        config=options.config,
        streaming=options.streaming,
        image_column=options.image_column,
        label_column=options.label_column,
        classes=None if options.classes is None else read_class_table(options.classes),
        labels_from=None if options.labels_from is None else os.fspath(options.labels_from),
        class_level=options.class_level,
        label_pattern=options.label_pattern,
        root=None if options.root is None else os.fspath(options.root),
        skip_missing=options.skip_missing,
    )


def _check(store: Store, options: AddOptions, sources: list[Source], stored: StoreClasses) -> None:
    """Refuse what can't be added to this store, before anything is written."""
    splits = {source.split or options.as_ for source in sources}
    require(
        splits.isdisjoint(WITH_LABELS) or not (store.exists and store.header.demo),
        f"{store.path} holds the demo's digits. Delete it, or name another store with --store.",
    )
    require(
        options.group is None or options.val_fraction or splits & {"val", "test"},
        "--group says what to hold out whole: use it with --val-fraction, --as val or --as test.",
    )
    theirs = {name for source in sources if source.split == "labeled" for name in source.classes}
    require(
        options.as_ or not stored.training or 2 * len(theirs & stored.names) >= len(theirs),
        f"This dataset has splits, but its classes ({listing(sorted(theirs), 5)}) are not the store's "
        f"({listing(sorted(stored.training), 5)}). To add each split as itself, give --as labeled. To put every image "
        "in the pool, give --as unlabeled.",
    )


def _register(
    store: Store,
    source: Source,
    split: Split | None,
    options: AddOptions,
    reporter: Reporter,
    inspector: Inspector | None,
) -> registering.Added:
    val_fraction = options.val_fraction if split == "labeled" else None
    group = options.group if val_fraction or split in ("val", "test") else None
    # Only --as moves a known image, and a dataset's unlabelled split is not what it was given for.
    move_known = options.as_ is not None and source.split != "unlabeled"
    return register(store, source, split, reporter, val_fraction, group, move_known=move_known, inspector=inspector)


def _look_through(source: Source, reporter: Reporter) -> None:
    """Go through a source's entries as adding it would, but decode and write nothing."""
    for text in source.notes:
        reporter.note(text)
    problems = []
    done = 0
    for done, entry in enumerate(source.entries, 1):
        if entry.problem:
            problems.append(replace(entry, data=None))
        if done % 1000 == 0:
            reporter.advance("Reading", done, source.total)
    reporter.advance("Reading", done, done)
    if problems:
        reporter.note(
            f"{counted(len(problems), 'file')} would fail, such as {problems[0].path}: {problems[0].problem}."
        )
