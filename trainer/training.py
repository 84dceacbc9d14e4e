"""`train`: a teacher from the labelled images, or a noised student from those and a manifest."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nslabels.errors import require
from nslabels.limits import check_classes
from nslabels.progress import Callback, Reporter
from nslabels.selection.targets import SMOOTHING, Targets
from nslabels.store import Location, Store, failures, manifests, tables
from nslabels.store.images import Images
from nslabels.store.records import ClassList, Model
from nslabels.trainer import lessons, remarks, saving, student
from nslabels.trainer.checkpoints import Checkpoints
from nslabels.trainer.defaults import Survey, inherited, plan, views
from nslabels.trainer.feed import Feed, Part
from nslabels.trainer.loop import fit
from nslabels.trainer.recipe import Recipe, check_ranges
from nslabels.vision import models
from nslabels.vision.hardware import Precision, pick_device, pick_precision
from nslabels.vision.preprocessing import Normalize


@dataclass(frozen=True, kw_only=True)
class Trained:
    name: str
    path: str
    architecture: str
    init: str  # `scratch`, or the model whose weights it started from
    teacher: str | None
    manifest: int | None
    labeled: int
    pseudo_labeled: int  # distinct images
    recipe: dict[str, Any]  # every setting, named as `train` takes it
    device: str
    loss: float
    val_accuracy: float | None
    seconds: float  # of the step loop
    waited: float  # of those seconds, for data
    notes: list[str]


def train(
    manifest: Location | None = None,
    *,
    model: str | None = None,
    init: str | None = None,
    name: str | None = None,
    steps: int | None = None,
    img_size: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    ema_decay: float | None = None,
    ratio: float | None = None,
    hard: bool = False,
    temperature: float = 1.0,
    smoothing: float = SMOOTHING,
    drop: float | None = None,
    drop_path: float | None = None,
    aug: bool = True,
    ops: int | None = None,
    magnitude: float | None = None,
    color: bool | None = None,
    hflip: float | None = None,
    vflip: float | None = None,
    min_crop: float | None = None,
    shift: float | None = None,
    cutout: float | None = None,
    seed: int = 0,
    precision: Precision = "auto",
    device: str | None = None,
    compile: bool | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Trained:
    """Train a model and save it in the store. What is left as None is picked from the data and the device.

    A run that was stopped carries on from its last checkpoint when it is started again with the same settings.

    Args:
        manifest: What `query` wrote. Without one, the model learns from the labelled images alone.
        model: A timm name (pretrained if it has a weights tag), a name in the store, `hf-hub:owner/repo` or a
            folder. A student's default is its teacher's architecture and starting weights.
        init: The starting weights: `scratch`, `pretrained`, or a model to continue from.
        name: What to call it. Default: `teacher-N` or `student-N`.
        steps: The length of training.
        img_size: The side of the model's input, in pixels.
        batch_size: Images in a step, labelled and pseudo-labelled together.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
        ema_decay: The decay, for each step, of the moving average that is saved. 0 saves the last weights.
        ratio: Pseudo-labelled images for each labelled one in a batch.
        hard: Learn the teacher's top class instead of its probabilities.
        temperature: Raises the teacher's probabilities to 1 / temperature. Below 1 sharpens them.
        smoothing: Label smoothing, for true and hard labels.
        drop: The dropout rate.
        drop_path: The stochastic depth rate of the last block.
        aug: False turns off all input noise that is not asked for by name.
        ops: RandAugment ops for each image.
        magnitude: The greatest strength of an op, from 0 to 10.
        color: Whether RandAugment may change colours.
        hflip: The probability of a left-right flip.
        vflip: The probability of an upside-down flip.
        min_crop: The smallest share of an image's area that a random crop keeps.
        shift: How far a crop may stray outside the image, as a share of its side.
        cutout: The largest side of a square that is greyed out, as a share of the image's.
        seed: Fixes the starting weights, the order of images and the noise.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        compile: Whether to compile the model. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    asked = {option: value for option, value in locals().items() if value is not None}
    check_ranges(asked)
    opened, reporter, chosen = Store.open(store), Reporter(progress), pick_device(device)
    asked["precision"] = pick_precision(precision, chosen, training=True)
    if name is not None:
        saving.check_name(opened, name)

    # What to learn from.
    images, selection, source, pseudo = Images(opened), None, None, None
    if manifest is None:
        classes = sorted(images.class_counts())
        require(
            len(classes) > 1,
            f"A teacher needs labelled images of two classes or more, and the store has {len(classes)}. "
            "Add them with `nslabels add FOLDER --as labeled`, or pass a manifest.",
        )
    else:
        selection = manifests.identify(opened, manifest)
        source = opened.iteration(selection.iteration)
        targets = Targets(opened, selection, hard=hard, temperature=temperature, smoothing=smoothing)
        classes = targets.classes
        images.require_classes(classes, "The manifest", "Train a new teacher, then run `infer` and `query` again.")
        pseudo = lessons.pseudo_labeled(opened, selection, targets, reporter)
        images = Images(opened)  # that may have read some for the first time
    check_classes(len(classes), "The model")
    labeled = lessons.labeled(images, classes, smoothing)
    survey = Survey.of(images, *(part.ids if part else np.empty(0, np.int64) for part in (labeled, pseudo)))

    with torch.random.fork_rng([chosen] if chosen.type == "cuda" else []):
        torch.manual_seed(seed)
        origin = student.choose_origin(opened, model, init, source, survey.first_model(chosen))
        asked = inherited(opened, origin, source, survey, chosen, aug) | asked
        learner = student.build(origin, classes, asked["img_size"], asked, reporter)
        network = learner.network
        recipe = plan(asked | learner.drops, survey, chosen, network, pretrained=origin.pretrained, aug=aug)
        view, canvas = views(network, recipe.img_size, survey)
        parts = _parts(labeled, pseudo, recipe)
        remarks.announce(origin, network, source, recipe, parts, chosen, reporter)

        feed = Feed(images, parts, canvas, chosen, seed)
        feed.hold(recipe.steps, len(classes), reporter)
        classifier = models.Classifier(name="", network=network, classes=classes, preprocessing=view)
        job = [recipe.as_options(), classifier.digest(), selection and selection.digest, source and source.number]
        checkpoints = Checkpoints(
            opened,
            [*job, labeled and labeled.digest(), canvas.size],
            lambda weights, folder: saving.write_model(replace(classifier, network=weights), folder),
        )
        fitted = fit(network, Normalize(view), feed.batches, recipe, chosen, checkpoints, reporter)
    if feed.failed:
        failures.update(opened, feed.failed)
        reporter.note(failures.describe(feed.failed))

    classifier = replace(classifier, network=fitted.network)
    record = Model(
        name="",
        architecture=models.config_of(origin)["architecture"],
        origin=origin.name,
        pretrained=origin.pretrained,
        parent=origin.record.name if origin.record and origin.pretrained else None,
        classes=ClassList(names=classes).key,
        parameters=models.count_parameters(network),
        digest=classifier.digest(),
        files={},
        manifests=[selection.number] if selection else [],
        images_version=tables.pin(images.table),
        recipe=recipe.as_options(),
        promoted=True,
        val_accuracy=None,
        seconds=fitted.seconds,
    )
    # Saved before it is scored, so that nothing that goes wrong there can lose it.
    record = saving.save(
        opened, classifier, record, saving.free_names(opened, name, "student" if source else "teacher")
    )
    checkpoints.discard()
    accuracy = remarks.val_accuracy(replace(classifier, name=record.name), record, images, chosen, reporter)
    if accuracy is not None:
        opened.catalog.put(lambda: replace(record, val_accuracy=accuracy))
        remarks.compare_with_teacher(opened, source, accuracy, record.name, reporter)
    return Trained(
        name=record.name,
        path=str(opened.model_folder(record.name)),
        architecture=record.architecture,
        init=origin.name if origin.pretrained else "scratch",
        teacher=source.teacher if source else None,
        manifest=selection.number if selection else None,
        labeled=survey.labeled,
        pseudo_labeled=survey.pseudo_labeled,
        recipe=record.recipe,
        device=str(chosen),
        loss=fitted.loss,
        val_accuracy=accuracy,
        seconds=fitted.seconds,
        waited=fitted.waited,
        notes=reporter.notes,
    )


def _parts(labeled: lessons.Lessons | None, pseudo: lessons.Lessons | None, recipe: Recipe) -> list[Part]:
    if labeled and pseudo:
        return [Part(labeled, recipe.labeled_in_batch), Part(pseudo, recipe.batch_size - recipe.labeled_in_batch)]
    return [Part(only, recipe.batch_size) for only in (labeled, pseudo) if only]
