"""The labelled images that models are scored on: a split or files outside the store, less what was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels import fs
from nslabels.errors import counted, listing, require
from nslabels.io.decode import content_hash
from nslabels.options.base import Location
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.selection.leaks import contents_trained_on, held_out_trained_on
from nslabels.sources.detect import open_sources
from nslabels.sources.entries import ReadOptions
from nslabels.sources.entry_reader import EntryReader, with_full_paths
from nslabels.sources.near_copies import copied_outside
from nslabels.store import Store, lineage
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader, Reader, Whites
from nslabels.store.records import Model
from nslabels.store.tables import Ids
from nslabels.vision.models import Classifier, records_of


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


def from_source(
    store: Store, location: str, reading: ReadOptions, split: Split, whites: Whites, reporter: Reporter
) -> EvalSet:
    """Return the labelled images of anything that `add` reads: of a dataset with splits, those of `split`."""
    sources = open_sources(location, reading, Path(store.path))
    if len(sources) > 1:
        found = listing(each.split for each in sources)
        sources = [each for each in sources if each.split == split]
        require(sources, f"{location} has no {split} split, only {found}. Change --split, or name one split's images.")
        reporter.note(f"{location} has several splits. Its {split} split is scored, as --split says.")
    source = sources[0]
    entries = list(with_full_paths(source))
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
        reporter.note(
            f"{counted(len(entries) - len(kept), 'image', 'are')} left out, because the store has dropped their class."
        )
    files = EntryReader(entries, whites)
    return EvalSet(
        name=location, store=None, files=files, ids=np.array(kept, np.int64), truth=np.array(labels, object)[kept]
    )


def without_trained_on(eval_set: EvalSet, store: Store, records: list[Model], reporter: Reporter) -> EvalSet:
    """Return a set of files outside the store, less those that these models trained on, or on near-copies of."""
    if not records:
        return eval_set
    images = Images(store)
    learnt = lineage.learnt_from(images, records)
    trained = np.flatnonzero(learnt.labeled | learnt.selected)
    seen = contents_trained_on(images, records, pa.array(_hashes(eval_set), pa.string()), reporter)
    return eval_set.without_seen(seen | copied_outside(images, trained, eval_set.files, eval_set.ids, reporter))


def validation(
    store: Store, classifier: Classifier, data: Location | None, whites: Whites, reporter: Reporter
) -> EvalSet:
    """Return the images to tune a finished model on, which may be none: those of `data`, or else the val split.

    Those that it trained on are left out. So are second copies, which would count as more evidence than they are.
    """
    records = records_of(store, [classifier])
    if data is not None:
        reading = ReadOptions(needs_labels=True, by_split=True)
        found = from_source(store, fs.resolve(data), reading, "val", whites, reporter)
        eval_set = without_trained_on(found, store, records, reporter)
    elif store.exists and Images(store).count:
        eval_set = from_split(Images(store), "val", records, reporter)
    else:
        nothing = np.empty(0, np.int64)
        return EvalSet(name="val", store=None, files=EntryReader([], whites), ids=nothing, truth=nothing.astype(object))
    note_trained_on(eval_set, reporter)
    if len(eval_set.ids):
        check_classes(classifier, set(eval_set.truth) - {""}, "the held-out", reporter)
    return eval_set.take(np.sort(np.unique(_hashes(eval_set), return_index=True)[1]))


def note_trained_on(eval_set: EvalSet, reporter: Reporter) -> None:
    if eval_set.trained_on:
        reporter.note(
            f"{counted(eval_set.trained_on, f'{eval_set.name} image', 'are')} left out, because a model or "
            "one of its ancestors "
            "trained on them, on copies of them or on their group."
        )


def check_classes(classifier: Classifier, labels: set[str], whose: str, reporter: Reporter) -> None:
    """Refuse a model that knows none of `labels`, and give a notice if it lacks some."""
    unknown = sorted(labels - set(classifier.classes))
    require(
        len(unknown) < len(labels),
        f"{classifier.name} knows none of {whose} classes. Classes are matched by name.\n"
        f"  {classifier.name}: {listing(classifier.classes)}\n  the images: {listing(unknown)}",
    )
    if unknown:
        reporter.note(
            f"{classifier.name} lacks some of {whose} classes, whose images count as wrong: {listing(unknown)}."
        )


def _hashes(eval_set: EvalSet) -> list[str]:
    """Return each image's content hash, which is empty if it can't be read."""
    if eval_set.store:
        stored = Images(eval_set.store).by_id.take(eval_set.ids, ["hash"])["hash"]
        return list(stored.fill_null("").to_pylist())
    files = (eval_set.files.read(one)[0] for one in eval_set.ids[:, None])
    return [content_hash(file.data) if isinstance(file, File) else "" for file in files]
