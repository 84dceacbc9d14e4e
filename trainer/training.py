"""`train`: a teacher from the labelled images, or a noised student from those and a manifest."""

import os
from dataclasses import dataclass
from typing import Any

from nslabels import fs
from nslabels.errors import require
from nslabels.fs import Location
from nslabels.progress import Callback, Reporter
from nslabels.store import Store, lineage, manifests, model_files
from nslabels.store.records import Metrics, Model
from nslabels.store.targets import SMOOTHING
from nslabels.trainer import promotion, remarks, saving
from nslabels.trainer.learner import Learner, Workshop
from nslabels.trainer.meter import tensorboard_writer
from nslabels.trainer.recipe import check_ranges
from nslabels.vision.device import Precision
from nslabels.vision.distributed import launch

# Options that have no bearing on which training it is: it may resume with others.
INCIDENTAL = ("restart", "keep_crops", "tensorboard", "device", "devices", "compile", "store", "progress")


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
    ranks: int
    loss: float
    val_accuracy: float | None
    promoted: bool  # whether it is now the default model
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
    pseudo_only: bool = False,
    freeze: float = 0.0,
    seed: int = 0,
    restart: bool = False,
    tensorboard: Location | None = None,
    precision: Precision = "auto",
    device: str | None = None,
    devices: int | None = None,
    compile: bool | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Trained:
    """Train a model and save it in the store. What is left as None is picked from the data and the device.

    A run that was stopped carries on from its last checkpoint when it is started again with the same settings. A
    student that is proven worse than its teacher on val is saved, but does not become the default model.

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
        pseudo_only: Learn from the manifest alone, to be fine-tuned on the labelled images afterwards.
        freeze: The share of the layers, from the input on, that stay as they are.
        seed: Fixes the starting weights, the order of images and the noise.
        restart: Start from the first step, though the same command was stopped midway.
        tensorboard: A folder in which to write the metrics for TensorBoard too.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        devices: How many processes to start on this machine, each with a GPU or a share of the cores.
        compile: Whether to compile the model. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    options = dict(locals())
    asked = {option: value for option, value in options.items() if value is not None}
    check_ranges(asked)
    require(manifest is not None or not pseudo_only, "--pseudo-only needs a manifest.")
    if tensorboard is not None:
        tensorboard_writer()
    command = {option: value for option, value in asked.items() if option not in INCIDENTAL}
    opened, reporter = Store.open(store), Reporter(progress)
    with launch("train", options) as ranks:
        ranks.require_store(opened)
        shop = Workshop(store=opened, device=ranks.device(device), ranks=ranks, reporter=reporter)
        selection = None
        if manifest is not None:  # which may be on the lead's machine alone
            selection = ranks.run_on_rank0(lambda: manifests.identify(opened, manifest))
            command["manifest"] = ranks.run_on_rank0(lambda: fs.resolve(manifest))
        learner = Learner(shop, selection, asked, command, board=os.fspath(tensorboard) if tensorboard else None)
        if name is not None:
            saving.check_name(opened, name, learner.job)
        saved = ranks.run_on_rank0(lambda: model_files.unreported(opened, learner.job))
        if saved is None:
            remarks.announce(learner, shop, "student" if selection else "teacher")
            learner.learn(selection, learner.recipe.steps)
        record = shop.lead(lambda: _conclude(shop, learner, saved, name))
    return Trained(
        name=record.name,
        path=opened.model_folder(record.name),
        architecture=record.architecture,
        init=record.origin if record.pretrained else "scratch",
        teacher=learner.source.teacher if learner.source else None,
        manifest=selection.number if selection else None,
        labeled=learner.survey.labeled,
        pseudo_labeled=learner.survey.pseudo_labeled,
        recipe=record.recipe,
        device=str(shop.device),
        ranks=ranks.size,
        loss=_final_loss(opened, record),
        val_accuracy=record.val_accuracy,
        promoted=record.promoted,
        seconds=record.seconds,
        waited=learner.meter.waited,
        notes=reporter.notes,
    )


def _final_loss(store: Store, model: Model) -> float:
    points = store.catalog.get(Metrics, model.job + model.digest).points
    return [value for _, metric, value in points if metric == "loss"][-1]


def _conclude(shop: Workshop, learner: Learner, saved: Model | None, name: str | None) -> Model:
    """Save the model before it is scored, so that nothing that goes wrong there can lose it."""
    store, source = shop.store, learner.source
    model = saved or learner.save(name, "student" if source else "teacher")
    learner.close()
    rival = (lineage.teacher_of(store, source) or store.promoted_model()) if source else None
    rival_name = rival.name if rival and rival.name != model.name else None
    accuracy, pair = promotion.score(store, model, rival_name, shop.device, shop.reporter)
    worse = pair is not None and pair.verdict == "worse"
    if pair and worse:
        shop.reporter.note(promotion.rejection(pair))
    elif pair and pair.difference < 0:
        shop.reporter.note(
            f"{model.name} is {-100 * pair.difference:.1f} points below {pair.baseline} on val, which may be chance. "
            f"To keep that one, pass --teacher {pair.baseline} to `infer`."
        )
    model = promotion.record(store, model, accuracy, promoted=not worse)
    model_files.release(store, model.name)
    return model
