"""`infer`: a teacher labels the pool and the val split as the next iteration."""

import time
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np

from nslabels.errors import require
from nslabels.progress import Callback, Reporter
from nslabels.sources.adding import Added, add
from nslabels.sources.unread import read_unread
from nslabels.store import Location, Store, failures, tables
from nslabels.store.embeddings import build_index
from nslabels.store.failures import Failure
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import TOP_K, LabelWriter, plan_iteration
from nslabels.store.records import Iteration
from nslabels.vision import models
from nslabels.vision.embedding import Embedder
from nslabels.vision.hardware import Precision, pick_device, pick_precision
from nslabels.vision.prediction import Predictor


@dataclass(frozen=True, kw_only=True)
class Inferred:
    iteration: int
    teacher: str
    images: int
    resumed: int  # of those, how many an earlier run had labelled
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
    extend: bool = False,
    embeddings: bool = False,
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
        extend: Label only the images that the newest iteration lacks, into that iteration, with its teacher and
            settings. Manifests made from it stay as they are.
        embeddings: Also keep the teacher's features. They give `similar`, each image's `distance` to the labelled
            ones, and the near-copies of held-out images, which are kept out of training from then on.
        top_k: How many classes' probabilities to keep for each image.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        batch_size: Images in one forward pass. Default: by the device and the image size.
        compile: Whether to compile the model. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(top_k > 0, "--top-k must be 1 or more.")
    opened, reporter = Store.open(store) if source is None or extend else Store(store), Reporter(progress)
    chosen = pick_device(device)
    resolved = pick_precision(precision, chosen)
    extended = opened.iteration() if extend else None
    if extended:
        require(extended.teacher_digest, f"Iteration {extended.number} was imported. Import a fuller file instead.")
        require(extended.embeddings or not embeddings, "The newest iteration has no embeddings. Leave out --extend.")
        teacher, resolved, embeddings = teacher or extended.teacher, extended.precision, extended.embeddings
    classifier = models.load(opened, teacher)
    digest = classifier.digest()
    require(
        not extended or digest == extended.teacher_digest,
        f"{classifier.name} does not have the weights that labelled the newest iteration. Leave out --extend.",
    )
    Images(opened).require_classes(
        classifier.classes,
        f"The teacher {classifier.name}",
        "Train a teacher on the labelled images with `nslabels train`, or use another --store.",
    )
    predictor = Predictor(
        classifier, chosen, resolved, reporter, batch_size=batch_size, compile=compile, features=embeddings
    )
    added = None if source is None else add(source, store=store, progress=reporter)
    opened.catalog.refresh()
    read_unread(opened, None, reporter)

    started, images = time.perf_counter(), Images(opened)
    ids = images.ids(TO_LABEL)
    require(len(ids), "The store has no pool to label. Add one with `nslabels add FOLDER`.")
    planned = plan_iteration(
        images,
        classifier.classes,
        teacher=classifier.name,
        teacher_digest=digest,
        teacher_parameters=models.count_parameters(classifier.network),
        preprocessing=asdict(classifier.preprocessing),
        precision=resolved,
        embeddings=embeddings,
        distances=embeddings and bool(images.class_counts()),
        top_k=min(top_k, len(classifier.classes)),
    )
    writer = LabelWriter(opened, extended or _unfinished(opened, planned) or planned, classifier.classes)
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
    """The last iteration, if it is an unfinished run of the same job."""
    last = next(reversed(store.catalog.all(Iteration)), None)
    job = ("teacher_digest", "precision", "top_k", "embeddings", "distances")
    return last if last and not last.complete and all(getattr(last, n) == getattr(planned, n) for n in job) else None


def _label(
    predictor: Predictor, images: Images, ids: tables.Ids, writer: LabelWriter, reporter: Reporter
) -> list[Failure]:
    """Label what the writer lacks of `ids`, committing as it goes. Returns the failures."""
    store, failed = images.store, list[Failure]()
    remaining = np.setdiff1d(ids, writer.done, assume_unique=True) if len(writer.done) else ids
    done = len(ids) - len(remaining)
    if done and not writer.iteration.complete:
        reporter.note(f"Resuming iteration {writer.iteration.number} after {done:,} of {len(ids):,} images.")
    embedder = Embedder(images, predictor, reporter) if writer.iteration.embeddings else None
    reporter.advance("Labelling", done, len(ids))

    def commit() -> None:
        if embedder:
            embedder.commit(writer.claim())
        failures.update(store, failed)
        writer.commit()

    with closing(predictor.predict(images, remaining, writer.iteration.top_k)) as predictions:
        for prediction in predictions:
            writer.add(embedder.take(prediction) if embedder else prediction.labels)
            failed += prediction.failures
            done += len(prediction.labels.ids) + len(prediction.failures)
            if (writer.due or (embedder and embedder.due)) and not writer.empty:
                commit()
            reporter.advance("Labelling", done, len(ids))
    if writer.empty:
        raise failures.lost(failed)
    commit()
    if embedder:
        build_index(store, writer.iteration)
        if embedder.near_copies:
            reporter.note(
                f"{embedder.near_copies:,} pool images are near-copies of val or test images, and are kept out of "
                "training from now on. `images.near_copy_of` pairs them."
            )

    def tried(failure: Failure) -> bool:
        at = np.searchsorted(remaining, -1 if failure.id is None else failure.id)
        return bool(at < len(remaining) and remaining[at] == failure.id)

    failures.update(store, failed, tried)
    return failed
