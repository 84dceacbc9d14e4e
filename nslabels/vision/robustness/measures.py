"""Putting models through trials and attacks, and the figures that come of it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nslabels.errors import listing
from nslabels.progress import Reporter
from nslabels.store.labels import class_index_map
from nslabels.vision.loader import Loader, in_parallel
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import attacks, perturbations
from nslabels.vision.robustness.suites import Suite
from nslabels.vision.scoring import EvalSet

Row = dict[str, Any]  # of the `robustness` relation
# For each suite: its rate, that over the reference's, and the mean of those.
_MEASURES = {"corruptions": ("error", "ce", "mce"), "perturbations": ("flip_probability", "fr", "mfr")}


@dataclass
class ErrorCounts:
    """One model's mistakes or flips, by kind and severity."""

    events: dict[str, dict[int | None, list[np.ndarray]]] = field(default_factory=lambda: defaultdict(dict))
    labels: list[np.ndarray] = field(default_factory=list)
    truth: list[np.ndarray] = field(default_factory=list)

    def levels(self, kind: str) -> dict[int | None, float]:
        """Each sequence counts the same, however many frames it has."""
        return {
            level: float(np.concatenate(some).mean() if level else np.mean([each.mean() for each in some]))
            for level, some in self.events[kind].items()
        }

    def rate(self, kind: str) -> float:
        return float(np.mean(list(self.levels(kind).values())))

    def least(self, kind: str) -> float:
        """Half of one event: what a rate of zero counts as, so that it can be divided by."""
        return 0.5 / sum(len(each) for some in self.events[kind].values() for each in some)


def tally(trials: Suite, predictors: list[Predictor], reporter: Reporter) -> list[ErrorCounts]:
    tallies, done, task = [ErrorCounts() for _ in predictors], 0, trials.suite.capitalize()
    reporter.advance(task, 0, trials.total)
    for kind, severity, truth, pixels in filter(lambda trial: len(trial.truth), trials.trials):
        for predictor, each in zip(predictors, tallies, strict=True):
            classifier = predictor.classifier
            whole = replace(classifier.preprocessing, crop_pct=1.0)  # they are cropped already
            said = predictor.classify(whole.crop(pixels.to(predictor.device)))
            labels = np.array(classifier.classes, object)[said]
            right = labels == truth
            each.events[kind].setdefault(severity, []).append(~right if severity else perturbations.flips(said, kind))
            # A sequence's frames are far from independent, so it is marked on its first.
            each.labels.append(labels[: len(truth)])
            each.truth.append(truth)
        done += len(truth)
        reporter.advance(task, done, trials.total)
    return tallies


def normalisers(trials: Suite, reference: ErrorCounts, name: str, reporter: Reporter) -> dict[str, float]:
    if flawless := [kind for kind in reference.events if not reference.rate(kind)]:
        reporter.note(
            f"{name} has a rate of zero for {listing(flawless)}, which counts as half of one case. "
            f"The ratios for {trials.suite} need more images to mean much."
        )
    return {kind: max(reference.rate(kind), reference.least(kind)) for kind in reference.events}


def rows(trials: Suite, ours: ErrorCounts, divisors: dict[str, float], recipe: dict[str, Any] | None) -> list[Row]:
    """`recipe` is the model's, if it is known."""
    (rate, ratio, mean), found, ratios = _MEASURES[trials.suite], [], {}
    for kind in ours.events:
        about = {"kind": kind, "in_training_noise": None if recipe is None else _trained_with(recipe, kind)}
        levels = {level: value for level, value in ours.levels(kind).items() if level}
        found += [about | {"measure": rate, "level": level, "value": value} for level, value in levels.items()]
        found.append(about | {"measure": rate, "value": ours.rate(kind)})
        if kind in divisors:
            ratios[kind] = 100 * max(ours.rate(kind), min(ours.least(kind), divisors[kind])) / divisors[kind]
            found.append(about | {"measure": ratio, "value": ratios[kind]})
    counted = [value for kind, value in ratios.items() if kind in trials.standard] or list(ratios.values())
    return [*found, {"measure": mean, "value": float(np.mean(counted))}]


def _trained_with(recipe: dict[str, Any], kind: str) -> bool:
    """Whether the training noise has an op of this kind, which flatters the model's result on it."""
    geometry = recipe["ops"] > 0 and recipe["magnitude"] > 0
    if kind in ("brightness", "contrast", "defocus_blur", "gaussian_blur", "blur", "saturate"):
        return bool(geometry and recipe["color"])
    if kind in ("shift", "translate"):
        return bool(geometry or recipe["shift"] > 0 or recipe["min_crop"] < 1)
    return bool(recipe["min_crop"] < 1 if kind == "scale" else geometry and kind in ("rotation", "rotate", "shear"))


def attack(
    exam: EvalSet, predictor: Predictor, strengths: list[float], steps: int, seed: int, reporter: Reporter
) -> list[Row]:
    """Accuracy under FGSM and PGD at each strength, in fp32 on the model's own input."""
    classifier, network, device = predictor.classifier, predictor.exact, predictor.device
    loader = Loader(exam.files, classifier.preprocessing, device)
    truth = class_index_map(list(exam.truth), classifier.classes)
    size = max(1, predictor.batch_size // (1 if device.type == "cpu" else 4))  # gradients take room
    cases = [("clean", 0.0), *((name, eps) for eps in strengths for name in ("fgsm", "pgd"))]

    def hits(start: int) -> np.ndarray:
        batch = loader.load(exam.ids[start : start + size])
        pixels, known = batch.claim().to(device).float(), truth[start : start + size]
        labels = torch.from_numpy(known.clip(0)).to(device)
        draws = [np.random.default_rng([seed, image]).uniform(-1, 1, pixels.shape[1:]) for image in batch.ids]
        begin, found = torch.from_numpy(np.stack(draws)).float().to(device), []
        for name, eps in cases:
            if name == "pgd":
                attacked = attacks.pgd(network, pixels, labels, eps, begin, steps)
            else:
                attacked = attacks.fgsm(network, pixels, labels, eps) if name == "fgsm" else pixels
            with torch.no_grad():
                found.append((network(attacked).argmax(1).cpu().numpy() == known) & batch.usable)
        return np.array(found)

    done, task, results = 0, f"Attacking {classifier.name}", []
    reporter.advance(task, 0, len(exam.ids))
    for result in (in_parallel if device.type == "cpu" else map)(hits, range(0, len(exam.ids), size)):
        results.append(result)
        done += result.shape[1]
        reporter.advance(task, done, len(exam.ids))
    accuracies = np.hstack(results).mean(1).tolist()
    return [
        {"measure": name, "level": eps, "value": value} for (name, eps), value in zip(cases, accuracies, strict=True)
    ]
