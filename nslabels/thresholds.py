"""A confidence threshold above which a stated share of a model's labels is right, with 95% confidence.

Thresholds are tried from the highest down, each with an exact binomial test on the held-out images that it accepts,
until one fails. Testing in a fixed order needs no correction for the number of tests. One wrong label near the top
would end it too early, though, so it starts again at a few fixed places, which share the 5% risk between them. A
start that is reached without a failure inherits the share of the one before.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nslabels.errors import NslabelsError, require

CONFIDENCE = 0.95
_RISK = 1 - CONFIDENCE
_MORE_IMAGES = "Add some with `nslabels add FOLDER --as val`, or name others with --val-data."
_MAX_ESTIMATE = 1_000_000  # images


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """With probability `confidence`, at least `min_precision` of the labels at or above `conf` are right."""

    conf: float
    min_precision: float
    confidence: float
    images: int  # the held-out images that it was found on
    accepted: int  # those of them that are at or above it
    correct: int  # those of the accepted ones whose label is right


def images_needed(min_precision: float, risk: float = _RISK) -> int:
    """Return the fewest images that can prove a precision. The model must get all of them right."""
    return math.ceil(math.log(risk) / math.log(min_precision))


def require_enough(count: int, min_precision: float) -> None:
    needed = images_needed(min_precision)
    require(
        count >= needed,
        f"--min-precision {min_precision:g} needs at least {needed:,} held-out labelled images, and there are "
        f"{count:,}. That is if the model gets all of them right; about {4 * needed:,} leave room for some mistakes. "
        + _MORE_IMAGES,
    )


def find_threshold(confs: NDArray[Any], correct: NDArray[np.bool_], min_precision: float) -> Threshold:
    """Return the lowest threshold that the held-out images prove, or raise an error that says what would help."""
    require_enough(len(confs), min_precision)
    order = np.argsort(-confs, stable=True)
    confs = confs[order]
    correct = correct[order]
    accepted = most_accepted(confs, correct, min_precision)
    if not accepted:
        raise _unproven(confs, correct, min_precision)
    return Threshold(
        conf=float(confs[accepted - 1]),
        min_precision=min_precision,
        confidence=CONFIDENCE,
        images=len(confs),
        accepted=accepted,
        correct=int(correct[:accepted].sum()),
    )


def most_accepted(confs: NDArray[Any], correct: NDArray[np.bool_], min_precision: float) -> int:
    """Return how many of these images, the most confident first, the lowest proven threshold accepts."""
    from scipy.special import bdtr  # slow to import

    counts = np.searchsorted(-confs, -confs, "right")  # a threshold accepts all the images that tie with it
    p_values = bdtr(np.cumsum(~correct)[counts - 1], counts, 1 - min_precision)
    starts = _starts(len(confs), min_precision)
    accepted = 0
    level = 0.0
    for start, end in pairwise([*starts, len(confs)]):
        level += _RISK / len(starts)
        passed = int(np.logical_and.accumulate(p_values[start:end] <= level).sum())
        if passed:
            accepted = int(counts[start + passed - 1])
        if passed < end - start:
            level = 0.0
    return accepted


def _starts(count: int, min_precision: float) -> list[int]:
    """Return where testing starts: at the first image where it can succeed, and then at each doubling."""
    number = max(1, (count // images_needed(min_precision)).bit_length())
    first = images_needed(min_precision, _RISK / number)
    return [min(count, first << doubling) - 1 for doubling in range(number)]


def _unproven(confs: NDArray[Any], correct: NDArray[np.bool_], min_precision: float) -> NslabelsError:
    count = len(confs)
    sentences = [
        f"The {count:,} held-out images prove no threshold to give a precision of {min_precision:g} with "
        f"{CONFIDENCE:.0%} confidence."
    ]
    lower = (percent / 100 for percent in range(math.ceil(100 * min_precision) - 1, 49, -1))
    if reachable := next((each for each in lower if most_accepted(confs, correct, each)), None):
        sentences.append(f"They do prove --min-precision {reachable:g}.")
    # The estimate is worth something only if it rests on a fair share of the images.
    factors = (factor for factor in (2, 3, 4, 6, 8, 12, 16) if factor * count <= _MAX_ESTIMATE)
    for factor in factors:
        if most_accepted(confs.repeat(factor), correct.repeat(factor), min_precision) >= factor * count / 10:
            sentences.append(f"If more images score as these do, about {factor * count:,} would be enough.")
            return NslabelsError(" ".join([*sentences, _MORE_IMAGES]))
    sentences.append("The model is wrong too often where it is confident, or some held-out labels are wrong.")
    return NslabelsError(" ".join(sentences))
