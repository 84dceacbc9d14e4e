"""`infer`: a teacher labels the pool and the val split as the next iteration."""

import time
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np

from nslabels.errors import require
from nslabels.progress import Callback, Reporter
from nslabels.sources.adding import Added, add
from nslabels.store import Location, Store, failures, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.labels import LabelWriter
from nslabels.store.records import ClassList, Iteration
from nslabels.vision import models
from nslabels.vision.hardware import Precision, pick_device, pick_precision
from nslabels.vision.prediction import Predictor

TOP_K = 16
_WANTED = "split IN ('unlabeled', 'val')"


@dataclass(frozen=True, kw_only=True)
class Inferred:
    iteration: int
    teacher: str
    images: int
    resumed: int  # of those, how many an earlier, unfinished run had labelled
    failed: int
    top_k: int
    precision: str
    device: str
    seconds: float  # reading, labelling and committing
    added: Added | None  # what became of `source`
    notes: list[str]


def infer(
    source: Location | None = None,
    *,
    teacher: str | None = None,
    top_k: int = TOP_K,
    precision: Precision = "auto",
    device: str | None = None,
    batch_size: int | None = None,
    compile: bool | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Inferred:
    """Store a teacher's soft labels for every pool and val image. An unfinished run of the same teacher is resumed.

    Args:
        source: Images to add to the pool first.
        teacher: A name in the store, a timm name with a weights tag, `hf-hub:owner/repo`, or a folder in timm's
            format. Default: the newest promoted model.
        top_k: How many classes' probabilities to keep for each image.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        batch_size: Images in one forward pass. Default: by the device and the image size.
        compile: Whether to compile the model. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(top_k > 0, "--top-k must be 1 or more.")
    opened, reporter = Store.open(store) if source is None else Store(store), Reporter(progress)
    chosen = pick_device(device)
    resolved = pick_precision(precision, chosen)
    classifier = models.load(opened, teacher)
    Images(opened).require_classes(
        classifier.classes,
        f"The teacher {classifier.name}",
        "Train a teacher on the labelled images with `nslabels train`, or use another --store.",
    )
    predictor = Predictor(classifier, chosen, resolved, reporter, batch_size=batch_size, compile=compile)
    added = None if source is None else add(source, store=store, progress=reporter)

    started = time.perf_counter()
    opened.catalog.refresh()
    images = Images(opened)
    ids = images.ids(_WANTED)
    require(len(ids), "The store has no pool to label. Add one with `nslabels add FOLDER`.")
    complete = opened.complete_iterations()
    planned = Iteration(
        number=0,
        teacher=classifier.name,
        teacher_digest=classifier.digest(),
        teacher_parameters=models.count_parameters(classifier.network),
        classes=ClassList(names=classifier.classes).key,
        preprocessing=asdict(classifier.preprocessing),
        precision=resolved,
        top_k=min(top_k, len(classifier.classes)),
        previous=complete[-1].number if complete else None,
        images_version=images.table.version,
    )
    writer = LabelWriter(opened, _unfinished(opened, planned) or planned, classifier.classes)
    failed = _label(predictor, images, ids, writer, reporter)
    iteration = writer.finish()
    if failed:
        reporter.note(failures.describe(failed))
    return Inferred(
        iteration=iteration.number,
        teacher=classifier.name,
        images=iteration.images,
        resumed=len(writer.done),
        failed=len(failed),
        top_k=iteration.top_k,
        precision=resolved,
        device=str(chosen),
        seconds=time.perf_counter() - started,
        added=added,
        notes=reporter.notes,
    )


def _unfinished(store: Store, planned: Iteration) -> Iteration | None:
    """The last iteration, if it is an unfinished run of the same job over the images that it has passed."""
    last = next(reversed(store.catalog.all(Iteration)), None)
    job = ("teacher_digest", "precision", "top_k")
    if last is None or last.complete or any(getattr(last, name) != getattr(planned, name) for name in job):
        return None
    then, now = (Images(store, iteration.images_version) for iteration in (last, planned))
    moved_in = np.setdiff1d(now.ids(f"{_WANTED} AND id < {then.count}"), then.ids(_WANTED), assume_unique=True)
    return None if len(moved_in) else last


def _label(
    predictor: Predictor, images: Images, ids: tables.Ids, writer: LabelWriter, reporter: Reporter
) -> list[Failure]:
    """Label what the writer lacks of `ids`, committing as it goes. Returns the failures."""
    store, failed = images.store, list[Failure]()
    remaining = ids[ids > writer.done.max(initial=-1)]
    done = len(ids) - len(remaining)
    if done:
        reporter.note(f"Resuming iteration {writer.iteration.number} after {done:,} of {len(ids):,} images.")
    reporter.advance("Labelling", done, len(ids))
    tables.pin(images.table)
    with closing(predictor.predict(images, remaining, writer.iteration.top_k)) as predictions:
        for labels, problems in predictions:
            writer.add(labels)
            failed += problems
            done += len(labels.ids) + len(problems)
            if writer.due and not writer.empty:
                failures.update(store, failed)
                writer.commit()
            reporter.advance("Labelling", done, len(ids))
    if writer.empty:
        raise failures.lost(failed)

    def tried(failure: Failure) -> bool:
        at = np.searchsorted(remaining, -1 if failure.id is None else failure.id)
        return bool(at < len(remaining) and remaining[at] == failure.id)

    failures.update(store, failed, tried)
    return failed
