"""How likely each given label is to be wrong, from what the other labels and the pool say of its image."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from nslabels.active.coverage import Rows
from nslabels.active.sample import Sample
from nslabels.heads.ensemble import Labels
from nslabels.heads.graph import Matrix

# The share of wrong labels is taken to be small until many labels show otherwise, as if these had been seen before.
_PRIOR_WRONG = 0.5
_PRIOR_RIGHT = 10
_SCALE_PRIOR = 5  # how firmly the log of the logits' scale is held to what their margins suggest
_MAX_FITTED = 2_000_000  # logits, to fit the two numbers to
_CONFUSION_WEIGHT = 0.3  # of one disagreement, beside an even prior of 1 for each pair of classes
_MAX_SCALE = 20
_MAD_TO_DEVIATION = 1.4826


def find_mistakes(sample: Sample, rows: Rows, labels: Labels, classes: int) -> tuple[Matrix, Labels]:
    """Return the chance that each of the `labels` of these `rows` is wrong, and the likeliest other class."""
    taught = labels
    for _ in range(2):  # the second time, the labels that look wrong no longer mislead the head
        held_out = sample.classify(rows, taught, classes).probabilities[rows]
        truth = _true_classes(np.log(np.nan_to_num(held_out) + 1e-30), labels)
        taught = truth.argmax(1)
    truth[np.arange(len(labels)), labels] = 0
    return truth.sum(1), truth.argmax(1)


def _true_classes(logits: Matrix, labels: Labels) -> Matrix:
    """Return the probabilities of each image's true class, given its label and the `logits` from the other labels.

    Some share of the labels is taken to be wrong. That share and a temperature are fitted together, so
    a head that often errs with confidence gets a high temperature, and its disagreement counts for little.
    """
    is_given = np.arange(logits.shape[1]) == labels[:, None]
    # Where classes lie far apart, the likelihood can't tell a few wrong labels from a high temperature. The spread of
    # the margins can: if they are normal, the log-odds are 2 * mean / variance times the margin.
    margins = logits[is_given] - np.where(is_given, -np.inf, logits).max(1)
    variance = (_MAD_TO_DEVIATION * np.median(np.abs(margins - np.median(margins)))) ** 2
    usual = float(np.log(np.clip(2 * np.median(margins) / (variance + 1e-9), 1, _MAX_SCALE)))

    # People confuse some classes more than others, and the head's disagreements with them show which.
    confusions = np.ones((logits.shape[1],) * 2, np.float32)
    np.add.at(confusions, (logits.argmax(1), labels), _CONFUSION_WEIGHT)
    np.fill_diagonal(confusions, 0)
    mistaken = (confusions / confusions.sum(1, keepdims=True)).T[labels]  # the chance of this label, for each class

    def joint(log_scale: float, wrong: float, rows: slice) -> Matrix:
        chances: Matrix = softmax(np.exp(log_scale) * logits[rows], 1)
        return chances * np.where(is_given[rows], 1 - wrong, wrong * mistaken[rows])

    def loss(point: tuple[float, float]) -> float:
        wrong = expit(point[1])
        prior = _PRIOR_WRONG * np.log(wrong) + _PRIOR_RIGHT * np.log1p(-wrong) - _SCALE_PRIOR * (point[0] - usual) ** 2
        return -float(
            np.log(joint(point[0], wrong, slice(None, None, logits.size // _MAX_FITTED + 1)).sum(1)).sum() + prior
        )

    log_scale, log_odds = minimize(loss, [usual, -3], method="L-BFGS-B", bounds=[(-3, 4), (-12, 0)]).x
    truth = joint(log_scale, expit(log_odds), slice(None))
    return np.asarray(truth / truth.sum(1, keepdims=True), np.float32)
