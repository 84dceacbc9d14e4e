"""How likely each given label is to be wrong, from what the other labels and the pool say of its image."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from nslabels.active.sample import Sample
from nslabels.heads.ensemble import Labels
from nslabels.heads.graph import Matrix

# The share of wrong labels is taken to be small until many labels show otherwise, as if these had been seen before.
_PRIOR_WRONG = 0.5
_PRIOR_RIGHT = 10
_SCALE_PRIOR = 5  # how firmly the log of the logits' scale is held to what their margins suggest
_MAX_FITTED = 2_000_000  # logits, to fit the two numbers to
_MAX_SCALE = 20
_MAD_TO_DEVIATION = 1.4826


def find_mistakes(sample: Sample, labels: Labels, classes: int) -> tuple[Matrix, Labels]:
    """Return each label's chance of being wrong, and the likeliest other class. The first rows have the `labels`."""
    rows = np.arange(len(labels))
    taught = labels
    for _ in range(2):  # the second time, the labels that look wrong no longer mislead the head
        held_out = sample.classify(rows, taught, classes).probabilities[rows]
        truth = _true_classes(np.log(np.nan_to_num(held_out) + 1e-30), labels)
        taught = truth.argmax(1)
    truth[rows, labels] = 0
    return truth.sum(1), truth.argmax(1)


def _true_classes(logits: Matrix, labels: Labels) -> Matrix:
    """Return the probabilities of each image's true class, given its label and the `logits` from the other labels.

    Some share of the labels is taken to be a random other class. That share and a temperature are fitted together,
    so a head that often errs with confidence gets a high temperature, and its disagreement counts for little.
    """
    is_given = np.arange(logits.shape[1]) == labels[:, None]
    # Where classes lie far apart, the likelihood can't tell a few wrong labels from a high temperature. The spread of
    # the margins can: if they are normal, the log-odds are 2 * mean / variance times the margin.
    margins = logits[is_given] - np.where(is_given, -np.inf, logits).max(1)
    variance = (_MAD_TO_DEVIATION * np.median(np.abs(margins - np.median(margins)))) ** 2
    usual = float(np.log(np.clip(2 * np.median(margins) / (variance + 1e-9), 1, _MAX_SCALE)))

    def joint(log_scale: float, wrong: float, rows: slice) -> Matrix:
        chances: Matrix = softmax(np.exp(log_scale) * logits[rows], 1)
        return chances * np.where(is_given[rows], 1 - wrong, wrong / (logits.shape[1] - 1))

    def loss(point: tuple[float, float]) -> float:
        wrong = expit(point[1])
        prior = _PRIOR_WRONG * np.log(wrong) + _PRIOR_RIGHT * np.log1p(-wrong) - _SCALE_PRIOR * (point[0] - usual) ** 2
        return -float(
            np.log(joint(point[0], wrong, slice(None, None, logits.size // _MAX_FITTED + 1)).sum(1)).sum() + prior
        )

    log_scale, log_odds = minimize(loss, [usual, -3], method="L-BFGS-B", bounds=[(-3, 4), (-12, 0)]).x
    truth = joint(log_scale, expit(log_odds), slice(None))
    return np.asarray(truth / truth.sum(1, keepdims=True), np.float32)
