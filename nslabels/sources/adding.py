"""`add`: register images."""

import os
from dataclasses import dataclass
from pathlib import Path

from nslabels.errors import listing, require
from nslabels.progress import Callback, Reporter
from nslabels.relations.session import Connection, connect
from nslabels.sources.entries import Source
from nslabels.sources.folders import only_parquet, read_folder
from nslabels.sources.registry import Registry
from nslabels.store import Location, Store, failures
from nslabels.store.images import SPLITS, Images, Split

_NOTES = {
    "moved": "{n:,} known images moved to {split}.",
    "relabeled": "{n:,} known images have a new true label.",
    "changed": "{n:,} files have changed since they were added: each has a new id, and its old one is retired.",
    "gone": "{n:,} files are no longer there, and their ids are retired.",
    "elsewhere": "{n:,} known images stay in their own splits. Only --as moves an image.",
    "without_label": "{n:,} images have no label, so they can't serve as {split} examples.",
}

# Images whose content is also in another split, or under another class.
_OVERLAPS = """
WITH contents AS (
    SELECT count(*) FILTER (split = 'labeled' AND excluded = 'leak') AS kept_out,
           bool_or(split = 'val') AND bool_or(split = 'test') AS val_and_test,
           count(DISTINCT true_label) > 1 AS disputed
    FROM stored WHERE split IN ('labeled', 'val', 'test') GROUP BY hash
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
    ignored: dict[str, int]  # by extension
    notes: list[str]


def add(
    source: Location,
    *,
    as_: Split | None = None,
    split: str | None = None,
    config: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Added:
    """Register the images of a folder or a Hugging Face dataset. Only what is new is added.

    Args:
        source: A folder (with one sub-folder for each class, if labelled), a saved dataset, Parquet, or a hub name.
        as_: What the images are for. New images join the pool by default; known ones move only if this is given.
        split: Which split of a dataset to read. A hub name needs it.
        config: Which configuration of a dataset to read.
        image_column: The dataset's column of images, if it has several.
        label_column: The dataset's column of labels, if it has several or an unusual name.
        store: The store's folder, which is made if need be. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(as_ in (None, *SPLITS), f"--as must be one of {listing(SPLITS)}, not {as_}.")
    require(os.fspath(source), "The source is empty. Name a folder or a dataset.")
    target, needs_labels = Store(store), as_ not in (None, "unlabeled")
    require(
        not (needs_labels and target.exists and target.header.demo),
        f"{target.path} holds the demo's digits. Delete it, or name another store with --store.",
    )
    path = Path(source).expanduser().resolve()
    require(
        path.exists() or split,
        f"There is no file or folder {os.fspath(source)}. Check the path; for a dataset on the hub, add --split.",
    )
    if path.exists() and not _is_dataset(path, target.path):
        require(
            not (split or config or image_column or label_column),
            f"{os.fspath(source)} is read as image files, so the options for datasets don't apply. "
            "To say what the images are for, use --as.",
        )
        found = read_folder(path, needs_labels=needs_labels, skip=target.path)
    else:
        from nslabels.sources.hugging_face import read_dataset  # slow to import

        found = read_dataset(
            path if path.exists() else os.fspath(source),
            split=split,
            config=config,
            image_column=image_column,
            label_column=label_column,
            needs_labels=needs_labels,
        )
    return register(target, found, as_, Reporter(progress))


def register(store: Store, source: Source, split: Split | None, reporter: Reporter) -> Added:
    with connect() as db:
        registry = Registry(store, db, source, split, reporter)
        registry.run()
        counts = registry.counts
        for name, text in _NOTES.items():
            if counts[name]:
                reporter.note(text.format(n=counts[name], split=split))
        if registry.failed:
            reporter.note(failures.describe(registry.failed))
        if split not in (None, "unlabeled"):
            _note_overlaps(db, Images(store), reporter)
    return Added(
        store=str(store.path),
        split=split or "unlabeled",
        **{name: counts[name] for name in ("added", "moved", "changed", "gone")},
        known=counts["known"] + counts["relabeled"],
        failed=len(registry.failed),
        ignored=dict(source.ignored),
        notes=reporter.notes,
    )


def _is_dataset(path: Path, store: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() in (".parquet", ".pq")
    saved = (path / "dataset_dict.json").exists() or all(
        (path / n).exists() for n in ("state.json", "dataset_info.json")
    )
    return saved or only_parquet(path, store)


def _note_overlaps(db: Connection, images: Images, reporter: Reporter) -> None:
    if images.count:
        db.register("stored", images.table)
        for text, count in zip(_OVERLAP_NOTES, db.execute(_OVERLAPS).fetchall()[0], strict=True):
            if count:
                reporter.note(text.format(count))
