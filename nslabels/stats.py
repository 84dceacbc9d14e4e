"""Accuracies and paired comparisons of models, with 95% intervals that hold up on small samples."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964  # standard deviations on either side, for 95%

VerdictWord = Literal["better", "worse", "not proven", "not checked"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A `model` against a `baseline`, on the same images."""

    baseline: str
    model: str
    difference: float
    interval: tuple[float, float]
    fixed: int  # images that only `model` gets right
    broke: int  # images that only `baseline` gets right
    verdict: Literal["better", "worse", "not proven"]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A model against all its baselines. It is better only if it beats every one, and worse if any beats it."""

    word: VerdictWord = "not checked"
    split: str | None = None
    images: int = 0
    accuracies: dict[str, float] = field(default_factory=dict)  # by name, with the judged model first
    comparisons: list[Comparison] = field(default_factory=list)


def judge(split: str, correct: dict[str, NDArray[np.bool_]]) -> Verdict:
    """Judge the first model against the others. `correct` says, for each, which of the same images it gets right."""
    model, *baselines = correct
    comparisons = [compare(baseline, correct[baseline], model, correct[model]) for baseline in baselines]
    return Verdict(
        word=overall(comparisons),
        split=split,
        images=len(correct[model]),
        accuracies={name: float(hits.mean()) for name, hits in correct.items()},
        comparisons=comparisons,
    )


def compare(baseline: str, before: NDArray[np.bool_], model: str, after: NDArray[np.bool_]) -> Comparison:
    """Compare two models, given which images each gets right."""
    fixed = int((after & ~before).sum())
    broke = int((before & ~after).sum())
    low, high = paired_difference(fixed, broke, len(before))
    return Comparison(
        baseline=baseline,
        model=model,
        difference=(fixed - broke) / len(before),
        interval=(low, high),
        fixed=fixed,
        broke=broke,
        verdict="better" if low > 0 else "worse" if high < 0 else "not proven",
    )


def wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """Return Wilson's score interval for a proportion."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_difference(fixed: int, broke: int, count: int) -> tuple[float, float]:
    """Return Bonett and Price's interval for a change in accuracy, from the images on which two models disagree."""
    up = (fixed + 1) / (count + 2)
    down = (broke + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def calibration_error(confs: NDArray[Any], hits: NDArray[Any], counts: NDArray[Any] | None = None) -> float:
    """Return the expected calibration error over ten equal bins. An entry is one image, or `counts` of them."""
    counts = np.ones(len(confs)) if counts is None else counts
    gaps = np.bincount(np.minimum(confs * 10, 9).astype(int), hits - counts * confs)
    return float(abs(gaps).sum() / counts.sum())


def overall(comparisons: list[Comparison]) -> Literal["better", "worse", "not proven"]:
    """Return the verdict of several comparisons together."""
    words = {comparison.verdict for comparison in comparisons}
    return "worse" if "worse" in words else "better" if words == {"better"} else "not proven"
