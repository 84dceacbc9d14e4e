"""`add`: register images."""

import os
from pathlib import Path

from nslabels.errors import require
from nslabels.io.table_reader import read_classes
from nslabels.options.images import AddOptions
from nslabels.progress import Reporter
from nslabels.sources.detect import open_source
from nslabels.sources.entries import ReadOptions
from nslabels.sources.register import Added, register
from nslabels.store import Store
from nslabels.store.images import WITH_LABELS

__all__ = ["Added", "add", "register"]


def add(options: AddOptions) -> Added:
    """Register images. Only what is new is added."""
    target = Store(options.store)
    require(
        not (options.as_ in WITH_LABELS and target.exists and target.header.demo),
        f"{target.path} holds the demo's digits. Delete it, or name another store with --store.",
    )
    reading = ReadOptions(
        needs_labels=options.as_ in WITH_LABELS,
        split=options.split,
        config=options.config,
        streaming=options.streaming,
        image_column=options.image_column,
        label_column=options.label_column,
        classes=None if options.classes is None else read_classes(options.classes),
        root=None if options.root is None else os.fspath(options.root),
        skip_missing=options.skip_missing,
    )
    found = open_source(options.source, reading, Path(target.path))
    return register(target, found, options.as_, Reporter(options.progress), options.val_fraction, options.group)
