"""What `train` tells the user before it starts, and finds out when it has ended."""

import torch

from nslabels.progress import Reporter
from nslabels.store import Store, lineage
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model
from nslabels.trainer.feed import Part
from nslabels.trainer.recipe import Recipe
from nslabels.vision import evaluation, models
from nslabels.vision.hardware import pick_precision
from nslabels.vision.prediction import Predictor


def announce(
    origin: models.Origin,
    network: torch.nn.Module,
    source: Iteration | None,
    recipe: Recipe,
    parts: list[Part],
    device: torch.device,
    reporter: Reporter,
) -> None:
    noise, parameters = recipe.noise, models.count_parameters(network)
    mix = f" ({parts[0].count} labelled, {parts[1].count} pseudo-labelled)" if len(parts) == 2 else ""
    reporter.note(
        f"Training {origin.name} {'from its weights' if origin.pretrained else 'from scratch'} at {recipe.img_size} px "
        f"on {device} in {recipe.precision}: {recipe.steps:,} steps of {recipe.batch_size} images{mix}, "
        f"learning rate {recipe.lr:g}. Noise: {noise.ops} RandAugment ops of magnitude {noise.magnitude:g}"
        f"{'' if noise.color else ' without colour'}, hflip {noise.hflip:g}, dropout {recipe.drop:g}, "
        f"stochastic depth {recipe.drop_path:g}."
    )
    if source and (parameters < 0.95 * source.teacher_parameters or recipe.img_size < (source.img_size or 0)):
        reporter.note(
            f"The student ({parameters / 1e6:.1f}M parameters, {recipe.img_size} px) is smaller than its teacher "
            f"({source.teacher_parameters / 1e6:.1f}M, {source.img_size} px). Expect it to approach the teacher "
            "rather than beat it."
        )


def val_accuracy(
    classifier: models.Classifier, record: Model, images: Images, device: torch.device, reporter: Reporter
) -> float | None:
    rows = evaluation.held_out(images, "val", [record])
    if not set(rows.truth) & set(classifier.classes):
        return None
    predictor = Predictor(classifier, device, pick_precision("auto", device), reporter)
    right, failed = evaluation.check(classifier, predictor, images, "val", rows, reporter)
    return int(right.sum()) / (len(right) - len(failed)) if len(failed) < len(right) else None


def compare_with_teacher(
    store: Store, source: Iteration | None, accuracy: float, name: str, reporter: Reporter
) -> None:
    teacher = lineage.stored_model(store, source.teacher_digest) if source else None
    if teacher and teacher.val_accuracy is not None and accuracy < teacher.val_accuracy:
        reporter.note(
            f"{name} is below its teacher on val ({accuracy:.1%} against {teacher.val_accuracy:.1%}). "
            f"To keep the teacher, pass --teacher {teacher.name} to `infer`."
        )
