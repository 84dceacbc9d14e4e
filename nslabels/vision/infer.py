"""`infer`: a teacher labels the pool and the val split as the next iteration."""

import time
from dataclasses import dataclass

from nslabels.errors import require
from nslabels.fs import Location
from nslabels.progress import Callback, Reporter
from nslabels.sources.add import Added, add
from nslabels.sources.lazy import read_unread
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.labels import TOP_K
from nslabels.vision import models
from nslabels.vision.device import Precision, pick_precision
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


def infer(
    source: Location | None = None,
    *,
    teacher: str | None = None,
    extend: bool = False,
    embeddings: bool = False,
    keep_crops: bool = False,
    top_k: int = TOP_K,
    precision: Precision = "auto",
    device: str | None = None,
    devices: int | None = None,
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
        keep_crops: Store each image at the teacher's size, uncompressed. Later passes at that size skip decoding.
        top_k: How many classes' probabilities to keep for each image.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        devices: How many processes to start on this machine, each with a GPU or a share of the cores.
        batch_size: Images in one forward pass. Default: by the device and the image size.
        compile: Whether to compile the model. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    options = dict(locals())
    require(top_k > 0, "--top-k must be 1 or more.")
    opened, reporter = Store.open(store) if source is None or extend else Store(store), Reporter(progress)
    with launch("infer", options) as ranks:
        chosen = ranks.device(device)
        resolved = pick_precision(precision, chosen)
        extended = opened.iteration() if extend else None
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
            batch_size=batch_size,
            compile=compile,
            features=embeddings or bool(extended and extended.distances),
        )

        def register() -> Added | None:
            added = None if source is None else add(source, store=store, progress=reporter)
            opened.catalog.refresh()
            read_unread(opened, None, reporter)
            return added

        added, started = ranks.run_on_rank0(register), time.perf_counter()
        ranks.require_store(opened)
        labelling = LabellingJob(
            opened, predictor, ranks, reporter, top_k=top_k, extended=extended, embeddings=embeddings
        )
        iteration = labelling.run(crops=keep_crops)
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
