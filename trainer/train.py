"""`train`: a teacher from the labelled images, or a noised student from those and a manifest."""

import os
from dataclasses import dataclass
from typing import Any

from nslabels import fs
from nslabels.errors import require
from nslabels.options.training import TrainOptions
from nslabels.progress import Reporter
from nslabels.store import Store, lineage, manifests, model_files
from nslabels.store.records import Metrics, Model
from nslabels.trainer import promotion, remarks, saving
from nslabels.trainer.learner import Learner, Workshop
from nslabels.trainer.meter import tensorboard_writer
from nslabels.trainer.recipe import check_ranges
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


def train(given: TrainOptions) -> Trained:
    options = vars(given) | {"temperature": given.temperature or 1.0}
    manifest, name, pseudo_only, tensorboard = given.manifest, given.name, given.pseudo_only, given.tensorboard
    store, progress, device = given.store, given.progress, given.device
    asked = {option: value for option, value in options.items() if value is not None}
    check_ranges(asked)
    require(manifest is not None or not pseudo_only, "--pseudo-only needs a manifest.")
    if tensorboard is not None:
        tensorboard_writer()
    command = {option: value for option, value in asked.items() if option not in INCIDENTAL}
    opened, reporter = Store.open(store), Reporter(progress)
    with launch(train, given) as ranks:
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
