"""`infer`: a teacher labels the pool and the val split as the next iteration."""

import time
from dataclasses import dataclass

from nslabels.errors import require
from nslabels.options.images import AddOptions
from nslabels.options.inference import InferOptions
from nslabels.progress import Reporter
from nslabels.sources.add import Added, add
from nslabels.sources.lazy import read_unread
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.vision import models
from nslabels.vision.device import pick_precision
from nslabels.vision.distributed import launch
from nslabels.vision.labelling import LabellingJob
from nslabels.vision.predictor import Predictor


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
    ranks: int
    seconds: float  # reading, labelling and committing
    added: Added | None  # what became of `source`
    notes: list[str]


def infer(options: InferOptions) -> Inferred:
    """Store a teacher's soft labels for every pool and val image. An unfinished run of the same teacher is resumed."""
    embeddings = options.embeddings
    teacher = options.teacher
    opened, reporter = (
        Store.open(options.store) if options.source is None or options.extend else Store(options.store),
        Reporter(options.progress),
    )
    with launch(infer, options) as ranks:
        chosen = ranks.device(options.device)
        resolved = pick_precision(options.precision, chosen)
        extended = opened.iteration() if options.extend else None
        if extended:
            require(extended.teacher_digest, f"Iteration {extended.number} was imported. Import a fuller file instead.")
            require(
                extended.embeddings or not embeddings, "The newest iteration has no embeddings. Leave out --extend."
            )
            require(not extended.snapshot, "The newest iteration's teacher was not stored. Leave out --extend.")
            teacher, resolved, embeddings = teacher or extended.teacher, extended.precision, extended.embeddings
        classifier = models.load(opened, teacher)
        require(
            not extended or classifier.digest == extended.teacher_digest,
            f"{classifier.name} does not have the weights that labelled the newest iteration. Leave out --extend.",
        )
        Images(opened).require_classes(
            classifier.classes,
            f"The teacher {classifier.name}",
            "Train a teacher on the labelled images with `nslabels train`, or use another --store.",
        )
        ranks.require_same("teacher or precision", (classifier.digest, resolved))
        predictor = Predictor(
            classifier,
            chosen,
            resolved,
            reporter,
            batch_size=options.batch_size,
            compile=options.compile,
            features=embeddings or bool(extended and extended.distances),
        )

        def register() -> Added | None:
            added = (
                None
                if options.source is None
                else add(AddOptions(options.source, store=options.store, progress=reporter))
            )
            opened.catalog.refresh()
            read_unread(opened, None, reporter)
            return added

        added, started = ranks.run_on_rank0(register), time.perf_counter()
        ranks.require_store(opened)
        labelling = LabellingJob(
            opened, predictor, ranks, reporter, top_k=options.top_k, extended=extended, embeddings=embeddings
        )
        iteration = labelling.run(crops=options.keep_crops)
    return Inferred(
        iteration=iteration.number,
        teacher=classifier.name,
        images=iteration.images,
        resumed=labelling.resumed,
        failed=len(labelling.failed),
        top_k=iteration.top_k,
        precision=resolved,
        device=str(chosen),
        ranks=ranks.size,
        seconds=time.perf_counter() - started,
        added=added,
        notes=reporter.notes,
    )
