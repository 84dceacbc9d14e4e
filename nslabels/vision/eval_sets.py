"""The labelled images that models are scored on: a split or files outside the store, less what was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.errors import listing, require
from nslabels.io.decode import content_hash
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.selection.leaks import contents_trained_on, held_out_trained_on
from nslabels.sources.detect import open_sources
from nslabels.sources.entries import Entry, ReadOptions
from nslabels.sources.near_copies import copied_outside
from nslabels.store import Store, lineage
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader, Reader, fetch
from nslabels.store.records import Model, Root
from nslabels.store.tables import Ids


@dataclass(frozen=True, kw_only=True)
class EvalSet:
    """An evaluation set is images with true labels: a split of `store`, or else files outside any store."""

    name: str
    store: Store | None
    files: Reader
    ids: Ids  # sorted
    truth: NDArray[np.object_]
    trained_on: int = 0  # how many were left out, because a model or one of its ancestors trained on them

    def take(self, rows: NDArray[np.bool_] | Ids) -> "EvalSet":
        """Return the set with only these rows."""
        return replace(self, ids=self.ids[rows], truth=self.truth[rows])

    def without_seen(self, seen: NDArray[np.bool_]) -> "EvalSet":
        return replace(self.take(~seen), trained_on=int(seen.sum()))


def from_split(images: Images, split: Split, records: Sequence[Model], reporter: Reporter) -> EvalSet:
    """Return a split's images that these models never trained on."""
    rows = images.with_labels(split)
    ids = rows["id"].to_numpy()
    truth = np.array(rows["true_label"].to_pylist(), object)
    whole = EvalSet(name=split, store=images.store, files=ImageReader(images), ids=ids, truth=truth)
    if not records or not len(ids):
        return whole
    return whole.without_seen(held_out_trained_on(images, list(records), ids, reporter))


def from_source(store: Store, location: str, reading: ReadOptions, split: Split, reporter: Reporter) -> EvalSet:
    """Return the labelled images of anything that `add` reads: of a dataset with splits, those of `split`."""
    sources = open_sources(location, reading, Path(store.path))
    if len(sources) > 1:
        found = listing(each.split for each in sources)
        sources = [each for each in sources if each.split == split]
        require(sources, f"{location} has no {split} split, only {found}. Change --split, or name one split's images.")
        reporter.note(f"{location} has several splits. Its {split} split is scored, as --split says.")
    source = sources[0]
    entries = list(source.entries)
    for note in source.notes:
        reporter.note(note)
    require(entries, f"There are no images in {location}.")
    unlabelled = [entry.path for entry in entries if entry.label is None and not entry.problem]
    require(
        not unlabelled,
        f"Some images in {location} have no class: {listing(unlabelled, 3)}. Give each a label, or leave it out.",
    )

    changes = store.class_changes
    labels = [changes.current(entry.label) if entry.label else "" for entry in entries]
    kept = [row for row, label in enumerate(labels) if label is not None]
    if len(kept) < len(entries):
        reporter.note(f"{len(entries) - len(kept):,} images are left out, because the store has dropped their class.")
    prefix = source.location.rstrip("/") + "/" if source.loose else source.location
    files = _EntryReader(prefix, entries, store)
    return EvalSet(
        name=location, store=None, files=files, ids=np.array(kept, np.int64), truth=np.array(labels, object)[kept]
    )


def without_trained_on(eval_set: EvalSet, store: Store, records: list[Model], reporter: Reporter) -> EvalSet:
    """Return a set of files outside the store, less those that these models trained on, or on near-copies of."""
    if not records:
        return eval_set
    files = (eval_set.files.read(one)[0] for one in eval_set.ids[:, None])
    hashes = pa.array([content_hash(file.data) if isinstance(file, File) else "" for file in files], pa.string())
    images = Images(store)
    learnt = lineage.learnt_from(images, records)
    trained = np.flatnonzero(learnt.labeled | learnt.selected)
    seen = contents_trained_on(images, records, hashes, reporter)
    return eval_set.without_seen(seen | copied_outside(images, trained, eval_set.files, eval_set.ids, reporter))


class _EntryReader:
    """This reads a source's entries, whose ids are their indices."""

    def __init__(self, prefix: str, entries: list[Entry], store: Store) -> None:
        self._prefix = prefix
        self._entries = entries
        # Images deeper than 8 bits are scaled as the store's own were, on which the models trained.
        self._whites: dict[str, float] = {}
        for root in store.catalog.all(Root):
            self._whites |= {kind: max(white, self._whites.get(kind, 0)) for kind, white in root.whites.items()}

    def read(self, ids: Ids) -> list[File | Failure]:
        return [self._read(index, self._entries[index]) for index in ids.tolist()]

    def crops(self, geometry: object) -> None:
        return None

    def _read(self, index: int, entry: Entry) -> File | Failure:
        path = self._prefix + entry.path
        if entry.problem:
            return Failure(path, entry.problem, index)
        return fetch({"id": index, "path": path, "data": entry.data, "hash": None, "root": 0}, {0: self._whites})
