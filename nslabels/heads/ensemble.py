"""Labelling a sample of the pool by ridge regression on all the layers at once, and by the class names if they help."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from nslabels.heads.graph import Layer, Matrix, unit
from nslabels.threads import cores, map_ahead

Labels = NDArray[np.int64]

# Cross-validation chooses among these. The first of each suits most data, and gives way only to a clear gain.
_REACHES = (0.85, 0.5, 0.0)  # label spreading's alpha, where 0 does not use the pool
_PENALTIES = (0.3, 0.05, 1.5)
_FOLDS = 10
_MAX_FOR_WEIGHTS = 400  # labelled images: weighing the layers costs the cube of this
_MIN_LAYER_WEIGHT = 0.05
_NAME_REACH = 0.6
_USUAL_NAME_SCALE = 0.5


@dataclass(frozen=True)
class Setting:
    """What the labels have chosen. Choosing costs about nine tenths of a fit."""

    weights: list[float]  # of the layers
    reach: float
    penalty: float


@dataclass(frozen=True, kw_only=True)
class SampleLabels:
    """The ensemble's answer for a sample of images."""

    probabilities: Matrix  # (n, classes), calibrated by cross-validation
    held_out: Matrix  # (labelled, classes): each labelled image's while it was left out, or NaN if it never was
    uses_pool: bool
    setting: Setting


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    """One setting, fitted and cross-validated."""

    logits: Matrix  # for the whole sample
    held_out: Matrix  # log-probabilities, for the rows of the folds in turn
    losses: Matrix  # the negative log-likelihood of their labels
    setting: Setting


def make_layers(raw: list[Matrix], classes: int) -> list[Layer]:
    width = int(np.clip(4 * classes, 192, 512))
    return [Layer(features, width) for features in raw]


def label_sample(
    layers: list[Layer], labels: Labels, classes: int, names: Matrix | None = None, setting: Setting | None = None
) -> SampleLabels:
    """Label a sample of images, of which the first have `labels`. `names` are any zero-shot logits for it.

    With the `setting` of an earlier answer, none is chosen again.
    """
    labeled = [layer.features[: len(labels)] for layer in layers]
    weights = setting.weights if setting else layer_weights(labeled, labels, classes)
    used = [(layer, np.float32(math.sqrt(weight))) for layer, weight in zip(layers, weights, strict=True) if weight]
    folds = _folds(labels)
    best = None
    for reach in [setting.reach] if setting else _REACHES if folds else _REACHES[:1]:
        parts = list(map_ahead(lambda each: each[1] * unit(each[0].smooth(each[0].features, reach)), used, cores()))  # noqa: B023
        features = np.hstack([*parts, np.ones((len(parts[0]), 1), np.float32)])
        for penalty in [setting.penalty] if setting else _PENALTIES if folds else _PENALTIES[:1]:
            candidate = _fit(features, labels, classes, names, folds, Setting(weights, reach, penalty))
            if best is None or _is_clearly_better(candidate, best):
                best = candidate
    assert best is not None
    held_out = np.full((len(labels), classes), np.nan, np.float32)
    held_out[np.concatenate([labels[:0], *folds])] = np.exp(best.held_out)
    return SampleLabels(
        probabilities=softmax(best.logits, 1), held_out=held_out, uses_pool=best.setting.reach > 0, setting=best.setting
    )


def refine_names(layer: Layer, logits: Matrix) -> Matrix:
    """Improve a zero-shot classifier's logits for a sample, by the sample itself. `layer` is the one that it reads."""
    # A name that matches everything a little would take too many images, so each is measured against its own mean.
    return layer.smooth(logits - logits.mean(0), _NAME_REACH)


def layer_weights(features: list[Matrix], labels: Labels, classes: int) -> list[float]:
    """Weigh the layers by the marginal likelihood of a Gaussian process whose kernel is the weighted sum of theirs.

    That reads every pair of labelled images, so with few labels it is far steadier than cross-validated accuracy.
    `features` are the labelled images' unit vectors. A layer that would add little gets 0.
    """
    some = rows_to_compare(labels)
    targets = _centred_one_hot(labels[some], classes).astype(np.float64)
    kernels = np.stack([*(each[some] @ each[some].T for each in features), np.eye(len(some))])  # the last is the noise
    weights = np.full(len(kernels), 0.1 / len(kernels) / classes)
    for _ in range(20):  # MacKay's fixed-point update, damped by the square root
        inverse = np.linalg.inv(np.tensordot(weights, kernels, 1) + 1e-7 * kernels[-1])
        dual = inverse @ targets
        fit = np.tensordot(kernels, dual @ dual.T).clip(1e-30)
        weights *= np.sqrt(fit / ((classes - 1) * np.tensordot(kernels, inverse).clip(1e-30)))
    shares = weights[:-1] / weights[:-1].sum()
    shares[shares < min(_MIN_LAYER_WEIGHT, shares.max())] = 0
    return list(map(float, shares / shares.sum()))


def rank_in_class(labels: Labels) -> Labels:
    """Return, for each label, how many of the same class come before it."""
    order = np.argsort(labels, stable=True)
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def fold_numbers(labels: Labels, folds: int) -> Labels:
    """Return each label's fold for stratified cross-validation, or -1 if it is its class's only one."""
    return np.where(np.bincount(labels, minlength=1)[labels] > 1, rank_in_class(labels) % folds, -1)


def rows_to_compare(labels: Labels) -> Labels:
    """Return the rows that layers are judged on. Pairs within a class tell, so classes are taken whole."""
    return np.lexsort([labels, rank_in_class(labels) // 8])[:_MAX_FOR_WEIGHTS]


def _centred_one_hot(labels: Labels, classes: int) -> Matrix:
    targets = np.full((len(labels), classes), -1 / classes, np.float32)
    targets[np.arange(len(labels)), labels] += 1
    return targets


def _folds(labels: Labels) -> list[Labels]:
    fold = fold_numbers(labels, _FOLDS)
    return [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]


def _fit(
    features: Matrix,
    labels: Labels,
    classes: int,
    names: Matrix | None,
    folds: list[Labels],
    setting: Setting,
) -> _Candidate:
    """Fit ridge regression, and scale its scores and the names' into logits that fit the held-out labels."""
    penalty = setting.penalty
    x = features[: len(labels)]
    y = _centred_one_hot(labels, classes)
    if len(x) < x.shape[1]:
        solver = np.linalg.solve(x @ x.T + penalty * np.eye(len(x), dtype=np.float32), x).T
    else:
        solver = np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1], dtype=np.float32), x.T)
    weights = solver @ y

    # Leaving a fold out needs no refit: its residuals grow by the inverse of one minus its block of the hat matrix.
    held_out = [
        y[fold] - np.linalg.solve(np.eye(len(fold)) - x[fold] @ solver[:, fold], y[fold] - x[fold] @ weights)
        for fold in folds
    ]
    rows = np.concatenate([labels[:0], *folds])
    scores: list[NDArray[np.floating]] = [features @ weights]
    held_scores: list[NDArray[np.floating]] = [np.vstack([y[:0], *held_out])]
    if names is not None:
        scores.append(names)
        held_scores.append(names[rows])
    # The prior on the names' scale would keep some of it even where the labels show that the names mislead.
    fits = [_fit_scales(np.stack(held_scores[:kinds]), labels[rows]) for kinds in range(len(scores), 0, -1)]
    scales, _ = min(fits, key=lambda fit: fit[1])
    scores = scores[: len(scales)]
    held_scores = held_scores[: len(scales)]
    log_probs = log_softmax(np.tensordot(scales, held_scores, 1), 1) if folds else y[:0]
    return _Candidate(
        logits=np.tensordot(scales, scores, 1).astype(np.float32),
        held_out=log_probs,
        losses=-log_probs[np.arange(len(rows)), labels[rows]],
        setting=setting,
    )


def _fit_scales(scores: Matrix, labels: Labels) -> tuple[NDArray[np.float64], float]:
    """Return what to multiply each kind of held-out score by (temperature scaling), and the loss that this leaves.

    `scores` are (kinds, n, classes).
    Few labels may all be right, which would make the scales endless. So each has a log-normal prior at its usual value.
    The ridge scores are about 0 or 1, and the gap that outweighs the other classes grows with the log of their number.
    """
    usual = np.array([3 + 3.5 * math.log(scores.shape[2]), _USUAL_NAME_SCALE][: len(scores)])
    if not len(labels):
        return usual, 0
    own = scores[:, np.arange(len(labels)), labels].sum(1)

    def objective(shifts: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        scales = usual * np.exp(shifts)
        log_probs = log_softmax(np.tensordot(scales, scores, 1), 1)
        loss = -log_probs[np.arange(len(labels)), labels].sum() + shifts @ shifts
        return loss, scales * (np.tensordot(scores, np.exp(log_probs)) - own) + 2 * shifts

    found = minimize(objective, np.zeros(len(usual)), jac=True, method="L-BFGS-B", bounds=[(-6, 4)] * len(usual))
    return usual * np.exp(found.x), found.fun


def _is_clearly_better(candidate: _Candidate, best: _Candidate) -> bool:
    """Return whether the held-out loss is lower by more than its standard error."""
    gains = best.losses - candidate.losses
    return bool(gains.mean() > gains.std() / math.sqrt(len(gains)) + 1e-3)
