"""`infer`: a teacher labels the pool and the val split as the next iteration."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nslabels.errors import require
from nslabels.io.class_files import read_class_prompts
from nslabels.options.inference import DEFAULT_TEXT_MODEL, InferOptions
from nslabels.progress import Reporter
from nslabels.sources.add import Added, add_to_pool
from nslabels.sources.lazy import read_unread
from nslabels.store import Store, features
from nslabels.store.features import Features
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model
from nslabels.vision import models
from nslabels.vision.backbone import Backbone
from nslabels.vision.device import pick_precision
from nslabels.vision.distributed import launch
from nslabels.vision.label_sources import Teacher
from nslabels.vision.labelling import Labelled, Labeller


@dataclass(frozen=True, kw_only=True)
class Inferred:
    iteration: int
    teacher: str
    images: int
    resumed: int  # of those, how many an earlier run had labelled
    failed: int
    top_k: int
    precision: str
    runtime: str  # empty if the labels came from cached features
    device: str
    ranks: int
    seconds: float  # reading, labelling and committing
    added: Added | None  # what became of `source`
    notes: list[str]


def infer(options: InferOptions) -> Inferred:
    """Store a teacher's soft labels for every pool and val image. An unfinished run of the same teacher is resumed."""
    store = Store.open(options.store) if options.source is None or options.extend else Store(options.store)
    reporter = Reporter(options.progress)
    with launch(infer, options) as ranks:
        device = ranks.device(options.device)
        extended = _to_extend(store, options) if options.extend else None
        precision = extended.precision if extended else options.precision
        labeller = Labeller(
            store=store,
            device=device,
            precision=pick_precision("auto" if precision == "int8" else precision, device),  # only features are in int8
            ranks=ranks,
            reporter=reporter,
            top_k=options.top_k,
            batch_size=options.batch_size,
            compile=options.compile,
            keep_crops=options.keep_crops,
            exact=precision == "fp32",
            extend=extended,
        )
        # The teacher is checked before the source is added, so that a bad one leaves no trace.
        label = _by_names(labeller, options) if options.classes is not None else _by_model(labeller, options)
        added = ranks.run_on_rank0(lambda: _add_source(store, options, reporter))
        ranks.require_store(store)
        started = time.perf_counter()
        labelled = label()
        iteration = labelled.iteration
        seconds = time.perf_counter() - started
        if table := features.find(store, iteration.features):
            ranks.run_on_rank0(table.build_index)
    return Inferred(
        iteration=iteration.number,
        teacher=iteration.teacher,
        images=iteration.images,
        resumed=labelled.resumed,
        failed=labelled.failed,
        top_k=iteration.top_k,
        precision=iteration.precision,
        runtime=iteration.runtime,
        device=str(device),
        ranks=ranks.size,
        seconds=seconds,
        added=added,
        notes=reporter.notes,
    )


def _to_extend(store: Store, options: InferOptions) -> Iteration:
    newest = store.iteration()
    require(newest.teacher_digest, f"Iteration {newest.number} was imported. Import a fuller file instead.")
    require(not newest.snapshot, "The newest iteration's teacher was not stored. Leave out --extend.")
    require(
        newest.features or not (newest.embeddings or newest.distances),
        "The newest iteration's features are from an older release, and can't be added to. Leave out --extend.",
    )
    require(newest.features or not options.embeddings, "The newest iteration has no embeddings. Leave out --extend.")
    return newest


def _by_model(labeller: Labeller, options: InferOptions) -> Callable[[], Labelled]:
    """Check the teacher, and return the function that labels with it."""
    store = labeller.store
    extended = labeller.extend
    name = options.teacher or (extended.teacher if extended else None)
    model = store.catalog.find(Model, name) if name else store.promoted_model()
    if model and model.features:
        current = map(store.class_changes.current, store.classes(model.classes))
        teacher = Teacher(name=model.name, classes=[each for each in current if each], digest=model.digest)
        label = partial(labeller.with_stored_head, model)
    else:
        classifier = models.load(store, name)
        teacher = Teacher.of(classifier)
        label = partial(labeller.with_model, classifier)
    require(
        not extended or teacher.digest == extended.teacher_digest,
        f"{teacher.name} does not have the weights that labelled the newest iteration. Leave out --extend.",
    )
    Images(store).require_classes(
        teacher.classes,
        f"The teacher {teacher.name}",
        "Train a teacher on the labelled images with `nslabels train`, or use another --store.",
    )
    labeller.ranks.require_same("teacher or precision", (teacher.digest, labeller.precision))
    if extended and extended.features:
        backbone = Backbone(store, store.catalog.get(Features, extended.features))
        return lambda: label(distances=labeller.features(backbone))
    return partial(label, own_features=options.embeddings)


def _by_names(labeller: Labeller, options: InferOptions) -> Callable[[], Labelled]:
    """Check the class names and the model that is to read them, and return the function that labels with them."""
    from nslabels.vision.zero_shot import check_class_names, label_by_names  # only this needs SciPy, which is slow

    assert options.classes is not None
    prompts = read_class_prompts(options.classes)
    model = options.teacher or DEFAULT_TEXT_MODEL
    Images(labeller.store).require_classes(list(prompts), "--classes", "Name the labelled images' classes.")
    labeller.ranks.require_same("classes or precision", (prompts, labeller.precision))
    check_class_names(labeller.store, model, prompts, labeller.reporter)
    return partial(label_by_names, labeller, model, prompts, distances=options.embeddings)


def _add_source(store: Store, options: InferOptions, reporter: Reporter) -> Added | None:
    added = None
    if options.source is not None:
        added = add_to_pool(options.source, options.store, reporter)
    store.catalog.refresh()
    read_unread(store, None, reporter)
    return added
