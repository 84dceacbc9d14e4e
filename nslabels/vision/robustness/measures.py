"""Corruption errors, flip rates and accuracy under attack, after Hendrycks and Dietterich (2019)."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nslabels.errors import listing
from nslabels.progress import Reporter
from nslabels.store.labels import class_index_map
from nslabels.store.records import Model
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.loader import Loader, in_parallel
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import attacks, perturbations
from nslabels.vision.robustness.suites import Suite

Row = dict[str, Any]  # of the `robustness` relation
# For each suite: its rate, that over the reference's, and the mean of those.
_MEASURES = {"corruptions": ("error", "ce", "mce"), "perturbations": ("flip_probability", "fr", "mfr")}
_GRADIENT_MEMORY = 4  # times that of a forward pass


@dataclass
class ErrorCounts:
    """These are one model's mistakes or flips, by kind and severity. Sequences have the severity None."""

    events: dict[str, dict[int | None, list[np.ndarray]]] = field(default_factory=lambda: defaultdict(dict))
    labels: list[np.ndarray] = field(default_factory=list)
    truth: list[np.ndarray] = field(default_factory=list)

    def by_severity(self, kind: str) -> dict[int | None, float]:
        """Return the rate at each severity. Each sequence counts the same, however many frames it has."""
        return {
            severity: float(np.concatenate(batches).mean() if severity else np.mean([each.mean() for each in batches]))
            for severity, batches in self.events[kind].items()
        }

    def rate(self, kind: str) -> float:
        return float(np.mean(list(self.by_severity(kind).values())))

    def min_rate(self, kind: str) -> float:
        """Return the rate of half of one event, which a rate of zero counts as so that it can be divided by."""
        return 0.5 / sum(len(each) for batches in self.events[kind].values() for each in batches)


def count_errors(suite: Suite, predictors: list[Predictor], reporter: Reporter) -> list[ErrorCounts]:
    counts = [ErrorCounts() for _ in predictors]
    task = suite.name.capitalize()
    done = 0
    reporter.advance(task, done, suite.total)
    for kind, severity, truth, pixels in suite.batches:
        if not len(truth):
            continue
        for predictor, errors in zip(predictors, counts, strict=True):
            classifier = predictor.classifier
            uncropped = replace(classifier.preprocessing, crop_pct=1.0)  # the images are cropped already
            label_ids = predictor.classify(uncropped.crop(pixels.to(predictor.device)))
            labels = np.array(classifier.classes, object)[label_ids]
            events = labels != truth if severity else perturbations.flips(label_ids, kind)
            errors.events[kind].setdefault(severity, []).append(events)
            # A sequence's frames are far from independent, so its accuracy is that of the first.
            errors.labels.append(labels[: len(truth)])
            errors.truth.append(truth)
        done += len(truth)
        reporter.advance(task, done, suite.total)
    return counts


def reference_rates(suite: Suite, reference: ErrorCounts, name: str, reporter: Reporter) -> dict[str, float]:
    """Return what each kind's rate is divided by."""
    if flawless := [kind for kind in reference.events if not reference.rate(kind)]:
        reporter.note(
            f"{name} has a rate of zero for {listing(flawless)}, which counts as half of one case. "
            f"The ratios for {suite.name} need more images to mean much."
        )
    return {kind: max(reference.rate(kind), reference.min_rate(kind)) for kind in reference.events}


def rows(suite: Suite, errors: ErrorCounts, divisors: dict[str, float], record: Model | None) -> list[Row]:
    """Return a model's rows of the `robustness` relation. It has a `record` if it is one of the store's."""
    rate, ratio, mean = _MEASURES[suite.name]
    result: list[Row] = []
    ratios = {}
    for kind in errors.events:
        about = {"kind": kind, "in_training_noise": None if record is None else _trained_with(record.recipe, kind)}
        for severity, value in errors.by_severity(kind).items():
            if severity:
                result.append(about | {"measure": rate, "level": severity, "value": value})
        result.append(about | {"measure": rate, "value": errors.rate(kind)})
        if kind in divisors:
            # A flawless model gets the same floor as the reference, and so is never rated worse than it.
            floor = min(errors.min_rate(kind), divisors[kind])
            ratios[kind] = 100 * max(errors.rate(kind), floor) / divisors[kind]
            result.append(about | {"measure": ratio, "value": ratios[kind]})
    counted = [value for kind, value in ratios.items() if kind in suite.standard] or list(ratios.values())
    return [*result, {"measure": mean, "value": float(np.mean(counted))}]


def _trained_with(recipe: dict[str, Any], kind: str) -> bool:
    """Return whether the training noise has an op of this kind, which flatters the model's result on it."""
    if "ops" not in recipe:  # a head on frozen features is fitted to clean images
        return False
    rand_augment = recipe["ops"] > 0 and recipe["magnitude"] > 0
    crops = recipe["min_crop"] < 1
    if kind in ("brightness", "contrast", "defocus_blur", "gaussian_blur", "blur", "saturate"):
        return bool(rand_augment and recipe["color"])
    if kind in ("shift", "translate"):
        return bool(rand_augment or recipe["shift"] > 0 or crops)
    if kind == "scale":
        return bool(crops)
    return bool(rand_augment and kind in ("rotation", "rotate", "shear"))


def attack(
    eval_set: EvalSet, predictor: Predictor, strengths: list[float], steps: int, seed: int, reporter: Reporter
) -> list[Row]:
    """Return the accuracy under FGSM and PGD at each strength, in fp32 on the model's own input."""
    classifier = predictor.classifier
    network = predictor.exact
    device = predictor.device
    loader = Loader(eval_set.files, classifier.preprocessing, device)
    true_ids = class_index_map(list(eval_set.truth), classifier.classes)
    batch_size = predictor.batch_size if device.type == "cpu" else max(1, predictor.batch_size // _GRADIENT_MEMORY)
    cases = [("clean", 0.0), *((name, eps) for eps in strengths for name in ("fgsm", "pgd"))]

    def correct_by_case(start: int) -> np.ndarray:
        batch = loader.load(eval_set.ids[start : start + batch_size])
        pixels = batch.claim().to(device).float()
        truth = true_ids[start : start + batch_size]
        labels = torch.from_numpy(truth.clip(0)).to(device)  # -1 is a class that the model lacks
        draws = [np.random.default_rng([seed, image]).uniform(-1, 1, pixels.shape[1:]) for image in batch.ids]
        random_start = torch.from_numpy(np.stack(draws)).float().to(device)
        correct = []
        for name, eps in cases:
            if name == "pgd":
                attacked = attacks.pgd(network, pixels, labels, eps, random_start, steps)
            else:
                attacked = attacks.fgsm(network, pixels, labels, eps) if name == "fgsm" else pixels
            with torch.no_grad():
                correct.append((network(attacked).argmax(1).cpu().numpy() == truth) & batch.usable)
        return np.array(correct)

    count = len(eval_set.ids)
    task = f"Attacking {classifier.name}"
    done = 0
    results = []
    reporter.advance(task, done, count)
    for result in (in_parallel if device.type == "cpu" else map)(correct_by_case, range(0, count, batch_size)):
        results.append(result)
        done += result.shape[1]
        reporter.advance(task, done, count)
    accuracies = np.hstack(results).mean(1).tolist()
    return [
        {"measure": name, "level": eps, "value": value} for (name, eps), value in zip(cases, accuracies, strict=True)
    ]
