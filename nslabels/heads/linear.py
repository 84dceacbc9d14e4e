"""Distilling a sample's soft labels into a linear head on one layer, by linear discriminant analysis (LDA).

LDA whitens by the variation within the classes, which the pool shows far better than a few labels do. On such soft
labels it was more accurate than logistic regression, and it has a closed form.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from nslabels.heads.calibration import scale_to_labels, scale_to_teacher
from nslabels.heads.ensemble import Labels, fold_numbers
from nslabels.heads.graph import Matrix

_SHRINKAGES = (0.02, 0.1, 0.5, 5.0)  # added to the covariance's diagonal, as a share of its mean
_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # rows: once the folds have given this many, the rest are skipped
_MAX_LABEL_WEIGHT = 5
_TRUSTED_LABELS = 20  # in a class, at which they count as much as the pool in calibration


@dataclass(frozen=True)
class Head:
    """A linear classifier, whose logits are `features @ weight.T + bias`."""

    weight: Matrix
    bias: Matrix

    def logits(self, features: Matrix) -> Matrix:
        return features @ self.weight.T + self.bias


def distil(
    layers: list[Matrix], labels: Labels, probabilities: Matrix, pool_weights: Matrix | None = None
) -> tuple[int, Head]:
    """Return the layer on which a head does best, and that head, calibrated. Cross-validation decides.

    The first rows of each layer have `labels`. The rest are pool images, and have the ensemble's `probabilities`.
    """
    classes = probabilities.shape[1]
    soft_labels = np.vstack([np.eye(classes, dtype=np.float32)[labels], probabilities])
    targets = soft_labels**2 / (soft_labels**2).sum(
        1, keepdims=True
    )  # sharpened, so that doubt blurs the classes' means less
    weights = _row_weights(targets, len(labels))
    if pool_weights is not None:
        weights[len(labels) :] *= pool_weights / max(float(pool_weights.mean()), 1e-12)
    fold = np.concatenate([fold_numbers(labels, _FOLDS), np.arange(len(probabilities)) % _FOLDS])
    sizes = np.bincount(fold[fold >= 0], minlength=1)
    folds = [fold == number for number in np.flatnonzero(sizes) if sizes[:number].sum() < _ENOUGH_HELD_OUT]
    held = np.concatenate([labels[:0], *map(np.flatnonzero, folds)])

    in_pool = held >= len(labels)
    follows_pool = in_pool.sum() > len(held) / 2

    best = np.inf, 0, _SHRINKAGES[-1], soft_labels[:0]
    for index, features in enumerate(layers if folds else []):
        fits = [_Discriminant(features, targets, np.where(rows, 0, weights)) for rows in folds]
        for shrinkage in _SHRINKAGES:
            logits = np.vstack(
                [fit.head(shrinkage).logits(features[rows]) for fit, rows in zip(fits, folds, strict=True)]
            )
            if follows_pool:  # with so many rows, expected accuracy chooses better than the likelihood does
                loss = -weights[held] @ soft_labels[held, logits.argmax(1)]
            else:
                calibrated = scale_to_labels(logits, soft_labels[held]) * logits
                loss = -weights[held] @ (soft_labels[held] * log_softmax(calibrated, 1)).sum(1)
            if loss < best[0]:
                best = loss, index, shrinkage, logits
    _, index, shrinkage, logits = best
    head = _Discriminant(layers[index], targets, weights).head(shrinkage)
    if folds:
        scale = _logit_scale(logits, soft_labels[held], in_pool, len(labels) / classes)
    else:  # with one image a class and no pool, nothing says how sure to be, so it is made unsure
        scale = 1 / max(float(np.ptp(head.logits(layers[index]))), 1e-6)
    return index, Head(np.float32(scale) * head.weight, np.float32(scale) * head.bias)


def _logit_scale(logits: Matrix, soft_labels: Matrix, in_pool: NDArray[np.bool_], labels_per_class: float) -> float:
    """Return the factor that calibrates held-out logits, as a geometric mean of the pool's answer and the labels'.

    A held-out label has still shaped the pool's pseudo-labels, so it flatters the head unless its class has many.
    """
    if in_pool.all():
        return scale_to_teacher(logits, soft_labels)
    by_labels = scale_to_labels(logits[~in_pool], soft_labels[~in_pool])
    if not in_pool.any():
        return by_labels
    trust = labels_per_class / (labels_per_class + _TRUSTED_LABELS)
    return float(by_labels**trust * scale_to_teacher(logits[in_pool], soft_labels[in_pool]) ** (1 - trust))


def _row_weights(targets: Matrix, labeled: int) -> Matrix:
    """Count a person's label for more than a pseudo-label, and a rare class's images for more than a common one's.

    The second goes only half way to equal classes, since new images may be like the pool or like the labelled set.
    """
    weights = np.ones(len(targets), np.float32)
    weights[:labeled] = np.clip(0.3 * (len(targets) - labeled) / max(labeled, 1), 1, _MAX_LABEL_WEIGHT)
    mass = weights @ targets + 1e-3
    balanced: Matrix = weights * (targets @ np.sqrt((mass.mean() / mass).clip(0.1, 10)))
    return balanced


class _Discriminant:
    """Gaussian classes that share one covariance, fitted to soft targets."""

    def __init__(self, features: Matrix, targets: Matrix, weights: NDArray[np.floating]) -> None:
        shares = (weights / weights.sum()).astype(np.float32)
        self._centre = shares @ features
        centred = features - self._centre
        self._priors = shares @ targets + 1e-9
        self._means = (targets * shares[:, None]).T @ centred / self._priors[:, None]
        centred *= np.sqrt(shares)[:, None]
        total = centred.T @ centred
        self._within = total - (self._means.T * self._priors) @ self._means
        self._variance = np.trace(total) / len(total) + 1e-12

    def head(self, shrinkage: float) -> Head:
        covariance = self._within + shrinkage * self._variance * np.eye(len(self._within), dtype=np.float32)
        weight = np.linalg.solve(covariance, self._means.T).T
        bias = np.log(self._priors) - (weight * self._means).sum(1) / 2 - weight @ self._centre
        return Head(np.ascontiguousarray(weight, np.float32), bias.astype(np.float32))
