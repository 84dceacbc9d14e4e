"""A run's first teacher: a stored model, an imported iteration, a head on frozen features, or a fine-tuned network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nslabels.errors import NslabelsError, require
from nslabels.heads import ensemble
from nslabels.heads.fit import labeled_sample
from nslabels.io.class_files import read_class_prompts
from nslabels.options.inference import DEFAULT_BACKBONE, DEFAULT_TEXT_MODEL
from nslabels.options.training import NOISE, RunOptions, TrainOptions
from nslabels.progress import Reporter
from nslabels.store import Store, lineage
from nslabels.store.features import FINAL, FeatureTable
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model
from nslabels.trainer.config import copy_options, names_in
from nslabels.trainer.control import same_start_as
from nslabels.vision import models
from nslabels.vision.backbone import Backbone, load_backbone
from nslabels.vision.frozen import Prompts, zero_shot_classifier
from nslabels.vision.labelling import Labeller
from nslabels.vision.text import names_have_meaning

LARGE_BACKBONE = "vit_base_patch14_dinov2.lvd142m"
_MIN_WEIGHT = 0.2  # among the layers of all the backbones, for one to be worth a pass over the pool
_MIN_NAME_SKILL = 0.5  # from 0 for chance to 1 for no mistake, for the class names to be worth that pass


@dataclass(frozen=True, kw_only=True)
class TeacherChoice:
    """Which kind of first teacher a run has. Just one of the first four fields is set."""

    stored: str | None = None  # the name of a model that is used as it is
    imported: int | None = None  # the number of an iteration
    backbones: Sequence[str] = ()  # to fit a head on. All but the first are used only if a trial favours them.
    fine_tune: dict[str, object] | None = None  # options of `train`, as the run's record keeps them
    prompts: Prompts | None = None


def choose_teacher(store: Store, options: RunOptions, reporter: Reporter) -> TeacherChoice:
    """Decide on the first teacher. This reads the store and changes nothing."""
    images = Images(store)
    if options.teacher:
        if imported := _imported(store, options.teacher):
            return TeacherChoice(imported=imported.number)
        spec = models.resolve(store, options.teacher)
        if spec.record and _predates_labels(images, spec.record):
            reporter.note(f"{spec.name} was trained before the labels last changed. Leave out --teacher to refit it.")
        return TeacherChoice(stored=spec.name)

    asks_for_new = options.model or options.init or options.classes is not None or options.frozen
    promoted = None if asks_for_new else store.promoted_model()
    if promoted and options.frozen is False and lineage.first_teacher(store, promoted).features:
        promoted = None
    imported = None if asks_for_new else _imported(store, None)
    if imported and (promoted is None or imported.created >= promoted.created):
        return TeacherChoice(imported=imported.number)
    if promoted and not _predates_labels(images, promoted):
        return TeacherChoice(stored=promoted.name)
    backbone = options.model
    if promoted:
        reporter.note(f"{promoted.name} was trained before the labels last changed, so a new teacher is made.")
        first = lineage.first_teacher(store, promoted)
        if not first.is_head:
            alike = copy_options(first, ["img_size", *names_in(NOISE)])
            return TeacherChoice(
                fine_tune=replace(alike, model=first.origin, init=same_start_as(first).init).non_default()
            )
        backbone = None if first.origin in _default_backbones(images) else first.origin

    if options.classes is not None:
        prompts = read_class_prompts(options.classes)
        images.require_classes(list(prompts), "--classes", "Name the labelled images' classes.")
        others = (DEFAULT_BACKBONE, LARGE_BACKBONE) if set(images.class_counts()) == set(prompts) else ()
        return TeacherChoice(backbones=(backbone,) if backbone else (DEFAULT_TEXT_MODEL, *others), prompts=prompts)
    require(
        len(images.class_counts()) > 1,
        "A run needs labelled images of two classes or more, class names in --classes, or a --teacher. "
        "Label some with `nslabels label`, or add them with `nslabels add FOLDER --as labeled`.",
    )
    if options.frozen or (options.frozen is None and not options.model and not options.init):
        return TeacherChoice(backbones=(backbone,) if backbone else _default_backbones(images))
    return TeacherChoice(fine_tune=TrainOptions(model=options.model, init=options.init).non_default())


def _default_backbones(images: Images) -> tuple[str, ...]:
    """Return the backbones to try, with the cheapest first. An image-text model is one only if the names tell."""
    text = [DEFAULT_TEXT_MODEL] if names_have_meaning(sorted(images.class_counts())) else []
    return DEFAULT_BACKBONE, *text, LARGE_BACKBONE


def _imported(store: Store, name: str | None) -> Iteration | None:
    """Return the imported iteration that has this number or teacher's name; with no name, the newest if it is one."""
    complete = store.complete_iterations()
    if name is None:
        complete = complete[-1:]
    elif store.catalog.find(Model, name):
        return None
    imported = (each for each in reversed(complete) if not each.teacher_digest)
    return next((each for each in imported if name in (None, each.teacher, str(each.number))), None)


def _predates_labels(images: Images, model: Model) -> bool:
    """Return whether there are labels, and they are not those that the model learnt from. A rename changes none."""
    store = images.store
    then = Images(store, model.images_version).labeled()
    now = images.labeled()
    renamed = list(map(store.class_changes.current, then["label"].to_pylist()))
    return len(images.class_counts()) > 1 and (then["id"] != now["id"] or renamed != now["label"].to_pylist())


def try_backbones(labeller: Labeller, first: Backbone, others: list[str], prompts: Prompts | None) -> list[Backbone]:
    """Return those of `others` that are worth a pass over the pool, the best first, going by the labelled images."""
    store = labeller.store
    images = Images(store, labeller.ranks.run_on_rank0(lambda: Images(store).version))
    prompts = prompts or dict.fromkeys(sorted(images.class_counts()))
    ids, labels = labeled_sample(images, list(prompts))
    some = ensemble.rows_to_compare(labels)
    backbones = [first]
    for name in others:
        try:
            backbones.append(load_backbone(store, name, labeller.device))
        except NslabelsError as error:
            labeller.reporter.note(f"Going on without {name}. {error}")
    if len(backbones) == 1:
        return []
    tables = [labeller.features(backbone, ids[some]) for backbone in backbones]
    some = some[np.all([table.has(ids[some]) for table in tables], 0)]
    merits = labeller.ranks.run_on_rank0(lambda: _merits(labeller, tables, prompts, ids[some], labels[some]))
    ranked = sorted(range(1, len(backbones)), key=lambda index: -merits[index])
    return [backbones[index] for index in ranked if merits[index] >= _MIN_WEIGHT]


def _merits(
    labeller: Labeller, tables: list[FeatureTable], prompts: Prompts, ids: np.ndarray, labels: np.ndarray
) -> list[float]:
    """Return each backbone's share of the layers' weights, plus 1 if it also reads the class names well."""
    layers = [
        ensemble.make_layers([table.take(ids, layer) for layer in table.layers], len(prompts)) for table in tables
    ]
    weights = iter(ensemble.layer_weights([layer.features for own in layers for layer in own], labels, len(prompts)))
    merits = [sum(next(weights) for _ in own) for own in layers]
    for index, table in enumerate(tables):
        if names := zero_shot_classifier(labeller.store, table, prompts, ids, labeller):
            logits = names.head.logits(table.take(ids, FINAL))
            accuracy = ((logits - logits.mean(0)).argmax(1) == labels).mean()
            chance = 1 / len(prompts)
            merits[index] += (accuracy - chance) / (1 - chance) >= _MIN_NAME_SKILL
    return merits
