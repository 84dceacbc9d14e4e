"""`predict`: classify images that are not in the store, a chunk at a time."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs, thresholds
from nslabels.errors import require
from nslabels.exchange.output import ClassFolders, staged, write_table
from nslabels.limits import BadImage
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import as_tuple
from nslabels.options.evaluation import PredictOptions
from nslabels.progress import Reporter
from nslabels.sources import layout
from nslabels.sources.detect import open_source
from nslabels.sources.entries import Entry, ReadOptions, Source
from nslabels.sources.entry_reader import EntryReader, with_full_paths
from nslabels.stats import wilson_interval
from nslabels.store import Store, failures
from nslabels.store.failures import Failure
from nslabels.store.model_files import white_levels
from nslabels.store.reader import Whites
from nslabels.threads import grouped
from nslabels.thresholds import Threshold
from nslabels.vision import eval_sets, scoring
from nslabels.vision.device import pick_device, pick_precision
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.loaded_model import load_classifier
from nslabels.vision.predictor import Predictor

# A chunk bounds the memory. It is large, since the device waits for a moment between two.
_CHUNK_IMAGES = 32_768
_CHUNK_BYTES = 256 << 20  # of images that are not files, such as an archive's
_CHUNK_CELLS = 4 << 20  # of labels
_MANY_TO_KEEP = 10_000  # rows
_TASK = "Classifying"


@dataclass(frozen=True, kw_only=True)
class Predicted(NotebookDisplay):
    model: str
    images: int  # that have a label
    failed: int
    out: str | None
    rows: pa.Table | None  # unless they were written to `out`
    classes: pa.Table  # `label`, and `n` images that have it
    threshold: Threshold | None
    accepted: int | None  # images at or above the threshold
    seconds: float
    device: str
    precision: str
    runtime: str
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.images > 0


def predict(options: PredictOptions) -> Predicted:
    """Classify the images of some sources. No store is changed."""
    store = Store(options.store)
    reporter = Reporter(options.progress)
    path, kind = _destination(options, store)
    with ExitStack() as stack:
        draft = path and stack.enter_context(staged(path, folder=kind == "folders", overwrite=options.overwrite))
        sources = [_open(source, options, store, reporter) for source in as_tuple(options.sources)]
        job = _Job(options, store, sources, reporter)
        rows = None
        if draft is None:
            if (job.total or 0) > _MANY_TO_KEEP:
                reporter.note(f"The {job.total:,} rows will be kept only in memory. --out writes them to a file.")
            rows = pa.Table.from_batches((batch for _, batch in job.run()), job.schema)
        elif kind == "folders":
            _write_folders(job, draft, options.copy)
        else:
            write_table(pa.RecordBatchReader.from_batches(job.schema, (batch for _, batch in job.run())), draft, kind)
    return job.result(path, rows)


def _destination(options: PredictOptions, store: Store) -> tuple[Path | None, str]:
    """Return where the rows go, and whether as `csv`, `parquet` or `folders`."""
    path = None
    kind = ""
    if options.out is not None:
        path = fs.output_path(options.out, store.path)
        is_folder = os.fspath(options.out).endswith(os.sep) or not path.suffix
        kind = "folders" if is_folder else path.suffix.lower()[1:]
        require(
            is_folder or kind in ("csv", "parquet"),
            f"End --out {options.out} in .csv or .parquet, or in / to get class folders.",
        )
        named = [each for each in (*as_tuple(options.sources), options.val_data) if isinstance(each, str)]
        require(str(path) not in map(fs.resolve, named), f"{options.out} is also an input. Choose another --out.")
    require(kind == "folders" or not options.copy, "--copy is for class folders: add --out FOLDER/.")
    return path, kind


class _Reading(ReadOptions):
    def refuse(self, kind: str, *names: str) -> None:
        """Refuse only the user's options. `skip_missing` is always on here, since a missing file is a row."""
        super().refuse(kind, *(name for name in names if name != "skip_missing"))


def _open(source: Any, options: PredictOptions, store: Store, reporter: Reporter) -> Source:
    if isinstance(source, str) and layout.is_image(os.path.basename(source)) and not os.path.isdir(source):
        # A link keeps its own name, and a missing file is a row like any other bad one.
        folder, name = os.path.split(source)
        place = os.path.join(fs.resolve(folder), name)
        return Source(location="", loose=False, entries=[layout.entry(place)], total=1)
    reading = _Reading(
        labels_from="none",
        skip_missing=True,
        split=options.split,
        config=options.config,
        streaming=options.streaming,
        image_column=options.image_column,
        root=None if options.root is None else os.fspath(options.root),
    )
    opened = open_source(source, reading, Path(store.path))
    for note in opened.notes:
        reporter.note(note)
    return opened


class _Job:
    """A model, ready to run over some sources, and the counts of what it has said so far."""

    def __init__(self, options: PredictOptions, store: Store, sources: list[Source], reporter: Reporter) -> None:
        device = pick_device(options.device)
        classifier = load_classifier(store, options.model)
        whites = white_levels(store, options.model)
        held_out = None
        if options.min_precision:
            held_out = eval_sets.validation(store, classifier, options.val_data, whites, reporter)
            thresholds.require_enough(len(held_out.ids), options.min_precision)

        self._reporter = reporter
        self._top_k = min(options.top_k, len(classifier.classes))
        self._classes = pa.array(classifier.classes, pa.string())
        self._predictor = Predictor(
            classifier,
            device,
            pick_precision(options.precision, device),
            reporter,
            batch_size=options.batch_size,
            compile=options.compile,
        )
        totals = [source.total for source in sources if source.total is not None]
        self.total = sum(totals) if len(totals) == len(sources) else None
        self._chunks = self._prepared(chain.from_iterable(map(with_full_paths, sources)), whites)
        self.threshold = None
        if held_out and options.min_precision:
            self.threshold = self._find_threshold(held_out, options.min_precision)

        self._counts = Counter[str]()
        self._accepted = 0
        self._failed = 0
        self._first_failure: Failure | None = None
        self._start = time.perf_counter()

    @property
    def schema(self) -> pa.Schema:
        fields = [("path", pa.string()), ("label", pa.string()), ("conf", pa.float32())]
        if self.threshold:
            fields.append(("review", pa.bool_()))
        for rank in range(2, self._top_k + 1):
            fields += [(f"label_{rank}", pa.string()), (f"conf_{rank}", pa.float32())]
        return pa.schema([*fields, ("error", pa.string())])

    def run(self) -> Iterator[tuple[list[Entry], pa.RecordBatch]]:
        """Yield each chunk's entries and their rows, in the sources' order."""
        done = 0
        for files in self._chunks:
            rows = self._classify(files, done)
            done += len(rows)
            self._counts.update(rows["label"].drop_null().to_pylist())
            self._failed += rows["label"].null_count
            if self.threshold:
                self._accepted += rows["review"].false_count
            yield files.entries, rows
        if done != self.total:
            self._reporter.advance(_TASK, done, done)

    def result(self, out: Path | None, rows: pa.Table | None) -> Predicted:
        images = self._counts.total()
        if first := self._first_failure:
            self._reporter.note(
                failures.describe([first])
                if self._failed == 1
                else f"{self._failed:,} files could not be used, such as {first.path} ({first.reason}). "
                "The column `error` has each one's reason."
            )
        if self.threshold and images:
            self._note_shift(self.threshold, images)
        counts = [{"label": label, "n": count} for label, count in self._counts.most_common()]
        return Predicted(
            model=self._predictor.name,
            images=images,
            failed=self._failed,
            out=None if out is None else str(out),
            rows=rows,
            classes=pa.Table.from_pylist(counts, pa.schema({"label": pa.string(), "n": pa.int64()})),
            threshold=self.threshold,
            accepted=self._accepted if self.threshold else None,
            seconds=time.perf_counter() - self._start,
            device=str(self._predictor.device),
            precision=self._predictor.precision,
            runtime=self._predictor.runtime,
            notes=self._reporter.notes,
        )

    def _prepared(self, entries: Iterable[Entry], whites: Whites) -> Iterator[EntryReader]:
        """Return the chunks, once the first has settled the precision and the fast paths for all of them."""
        least = max(1 / _CHUNK_IMAGES, self._top_k / _CHUNK_CELLS)
        groups = grouped(entries, lambda entry: max(least, len(entry.data or b"") / _CHUNK_BYTES), 1)
        chunks = (EntryReader(group, whites) for group in groups)
        first = next(chunks, None)
        require(first, "The source has no images.")
        assert first
        self._predictor.prepare(first, np.arange(len(first.entries)), self.total)
        return chain([first], chunks)

    def _find_threshold(self, held_out: EvalSet, min_precision: float) -> Threshold:
        """Return the threshold for the very predictor that will label the images, since precision moves confidences."""
        found = scoring.run_predictor(self._predictor, held_out, "Finding the threshold", self._reporter)
        return scoring.threshold_of(held_out, found, min_precision, self._reporter)

    def _classify(self, files: EntryReader, done: int) -> pa.RecordBatch:
        count = len(files.entries)
        top_ids = np.zeros((self._top_k, count), np.int32)
        top_probs = np.zeros((self._top_k, count), np.float32)
        errors: list[str | None] = [None] * count
        for batch in self._predictor.predict(files, np.arange(count), self._top_k):
            top_ids[:, batch.labels.ids] = batch.labels.top_ids.T
            top_probs[:, batch.labels.ids] = batch.labels.top_probs.T
            for failure in batch.failures:
                assert failure.id is not None
                errors[failure.id] = failure.reason
                self._first_failure = self._first_failure or failure
            done += len(batch.labels.ids) + len(batch.failures)
            self._reporter.advance(_TASK, done, self.total)

        failed = np.array([error is not None for error in errors])
        columns = {"path": [entry.path for entry in files.entries], "error": errors}
        for rank, (ids, probs) in enumerate(zip(top_ids, top_probs, strict=True), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            columns[f"label{suffix}"] = self._classes.take(pa.array(ids, mask=failed))
            columns[f"conf{suffix}"] = pa.array(probs, mask=failed)
        if self.threshold:
            columns["review"] = pc.less(columns["conf"], self.threshold.conf).fill_null(True)
        return pa.RecordBatch.from_pydict(columns, self.schema)

    def _note_shift(self, threshold: Threshold, images: int) -> None:
        """Say so if the share that is accepted shows these images to be unlike the held-out ones."""
        ours = wilson_interval(self._accepted, images)
        theirs = wilson_interval(threshold.accepted, threshold.images)
        if ours[1] < theirs[0] or theirs[1] < ours[0]:
            self._reporter.note(
                f"The threshold accepts {self._accepted / images:.0%} of these images, but "
                f"{threshold.accepted / threshold.images:.0%} of the held-out ones. So the two sets differ, and the "
                "precision may not hold here. Label a random sample of these images, and give it as --val-data."
            )


def _write_folders(job: _Job, root: Path, copy: bool) -> None:
    """Sort the images into class folders, beside a CSV file of their rows."""
    folders = ClassFolders(root, copy=copy)

    def place(entry: Entry, label: str | None, review: bool | None) -> str | None:
        if label is None:
            return None
        below = "" if review is None else "review" if review else "accepted"
        try:
            return folders.add(label, entry.path, entry.data, below)
        except BadImage:  # it has gone since it was classified
            return None

    def placed(entries: list[Entry], rows: pa.RecordBatch) -> pa.RecordBatch:
        reviews = rows["review"].to_pylist() if job.threshold else [None] * len(rows)
        files = list(map(place, entries, rows["label"].to_pylist(), reviews))
        return rows.append_column("saved_as", pa.array(files, pa.string()))

    schema = job.schema.append(pa.field("saved_as", pa.string()))
    batches = (placed(entries, rows) for entries, rows in job.run())
    write_table(pa.RecordBatchReader.from_batches(schema, batches), root / "predictions.csv", "csv")
