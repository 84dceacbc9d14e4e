"""Two models on the same images, with 95% intervals that hold up on small samples."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`model` against `baseline`, image by image."""

    baseline: str
    model: str
    difference: float
    interval: tuple[float, float]
    fixed: int  # images that only `model` gets right
    broke: int
    verdict: Literal["better", "worse", "not proven"]


def compare(baseline: str, before: NDArray[np.bool_], model: str, after: NDArray[np.bool_]) -> Comparison:
    fixed, broke = int((after & ~before).sum()), int((before & ~after).sum())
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
    """Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_difference(fixed: int, broke: int, count: int) -> tuple[float, float]:
    """Bonett and Price's interval for the change in accuracy, from the images on which two models disagree."""
    up, down = (fixed + 1) / (count + 2), (broke + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def calibration_error(confs: NDArray[Any], hits: NDArray[Any], counts: NDArray[Any] | None = None) -> float:
    """The mean gap between confidence and accuracy, in ten equal bins. An entry is one image, or `counts` of them."""
    counts = np.ones(len(confs)) if counts is None else counts
    gaps = np.bincount(np.minimum(confs * 10, 9).astype(int), hits - counts * confs)
    return float(abs(gaps).sum() / counts.sum())


def overall(comparisons: list[Comparison]) -> Literal["better", "worse", "not proven"]:
    """A model is better only if it beats every baseline, and worse if any beats it."""
    words = {comparison.verdict for comparison in comparisons}
    return "worse" if "worse" in words else "better" if words == {"better"} else "not proven"
