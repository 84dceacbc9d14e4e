"""Class priors: estimating the share of the pool that each class really has, and aligning labels to such shares."""

import numpy as np
from numpy.typing import NDArray

from nslabels.store import lineage, tables
from nslabels.store.images import Images
from nslabels.store.labels import on_val, open_labels
from nslabels.store.records import Iteration

Priors = NDArray[np.float64]  # one share for each label id, summing to 1

# Each class counts as this many more val images that the teacher got right, so a small val split corrects little.
_PSEUDO_COUNT = 10
_MIN_VAL_PER_CLASS = 10
_STEPS = 40
# Teachers are underconfident, from noise and label smoothing. Probabilities are squared before their mass is counted.
_SHARPEN = 2
_SAMPLE_PER_CLASS = 200
_MIN_SAMPLE = 10_000
_MAX_SAMPLE = 200_000


class ProbabilitySample:
    """The top classes and sharpened probabilities of an even sample of an iteration's pool images."""

    def __init__(self, labels: tables.Table, unselectable: tables.Ids, classes: int) -> None:
        total = labels.count_rows()
        wanted = int(np.clip(_SAMPLE_PER_CLASS * classes, _MIN_SAMPLE, _MAX_SAMPLE))
        # More are read, so that about `wanted` are left without the unselectable ones.
        size = min(total, wanted * total // max(1, total - len(unselectable)) + 1)
        rows = labels.take(np.linspace(0, total - 1, size).round().astype(np.int64), ["id", "top_ids", "top_probs"])
        selectable = ~np.isin(rows["id"].to_numpy(), unselectable)
        if selectable.any():
            rows = rows.filter(selectable)
        self._classes = classes
        self._top_ids = tables.matrix(rows["top_ids"]).astype(np.intp)
        self._probs = tables.matrix(rows["top_probs"]).astype(np.float64).clip(1e-30) ** _SHARPEN

    @property
    def expected_error(self) -> float:
        """The error rate that the teacher's own probabilities imply."""
        return float(1 - (self._probs[:, 0] / self._probs.sum(1)).mean())

    def class_mass(self, factors: NDArray[np.float64]) -> Priors:
        """Return each class's share, once every image's probabilities are multiplied by `factors` and renormalised."""
        scaled = self._probs * factors[self._top_ids]
        scaled *= 1 / np.einsum("ij->i", scaled)[:, None]
        return np.bincount(self._top_ids.ravel(), scaled.ravel(), self._classes) / len(scaled)

    def alignment_factors(self, priors: Priors) -> list[float]:
        """Return what to multiply the probabilities by, so that the classes get `priors` (Sinkhorn-Knopp scaling)."""
        factors = np.ones(self._classes)
        for _ in range(_STEPS):
            factors = (factors * priors / self.class_mass(factors).clip(1e-9)).clip(1e-6, 1e6)
        # They were fitted to sharpened probabilities, and will multiply the stored ones.
        return [float(f"{factor:.5g}") for factor in factors ** (1 / _SHARPEN)]

    def estimate_prior_shift(self, training_priors: Priors) -> Priors:
        """Return the most likely priors, for a teacher that learnt under `training_priors` (Saerens' EM)."""
        priors = training_priors
        for _ in range(_STEPS):
            priors = self.class_mass(priors.clip(1e-9) / training_priors)
        return priors


def labeled_priors(images: Images, classes: list[str]) -> Priors:
    """Return the classes' shares of the labelled images, or equal shares if there are none."""
    counts = images.class_counts()
    return _normalised(np.array([max(1, counts[name]) for name in classes], np.float64))


def estimate_priors(
    images: Images, iteration: Iteration, labels: tables.ById, predicted: Priors, unselectable: tables.Ids
) -> Priors:
    """Return the pool's class priors. `predicted` is the shares that the teacher's labels give it.

    They are taken to be the labelled set's, unless they differ by more than the teacher's mistakes can explain.
    """
    store = images.store
    classes = store.classes(iteration.classes)
    labeled = labeled_priors(images, classes)
    truth, pred = on_val(images, labels, classes)
    known = truth >= 0
    val_per_class = int(known.sum()) / len(classes)
    if val_per_class >= _MIN_VAL_PER_CLASS:
        priors = estimate_label_shift(predicted, truth[known], pred[known])
        error = float((truth != pred)[known].mean())
    elif iteration.top_k == 1:
        return predicted
    else:
        # With nothing to check it against, a student's estimate drifts. Its first teacher's does not.
        first = lineage.first_iteration(store, iteration)
        comparable = first.complete and (first.classes, first.id_digest) == (iteration.classes, iteration.id_digest)
        sample = ProbabilitySample(
            open_labels(store, first) if comparable else labels.table, unselectable, len(classes)
        )
        priors = sample.estimate_prior_shift(labeled)
        error = sample.expected_error
        val_per_class = 0
    if not images.class_counts():
        return priors
    # EM can drive a rare class to zero, and its logarithm would then swamp the other classes'.
    floor = np.maximum(predicted / 4, labeled / 1000)
    return shrink_to_prior(np.maximum(priors, floor), labeled, error, val_per_class)


def shrink_to_prior(estimate: Priors, prior: Priors, error: float, val_per_class: float) -> Priors:
    """Pull `estimate` towards `prior`, as far as noise explains the gap (James-Stein shrinkage of the log ratios)."""
    gaps = np.log(estimate / prior)
    gaps -= gaps.mean()
    # The variance of a log ratio: sampling error in the confusion matrix, magnified by inverting that matrix.
    # Adding 3 images keeps it finite with no val split.
    accuracy = max(1 - error, 0.05)
    noise = 2 * error / (accuracy**2 * (val_per_class + 3))
    # Squaring the usual ratio leaves a clear long tail almost whole.
    kept = max(0, 1 - (noise / max((gaps**2).mean(), 1e-12)) ** 2)
    return _normalised(prior * np.exp(gaps * kept))


def estimate_label_shift(predicted: Priors, truth: tables.Ids, pred: tables.Ids) -> Priors:
    """Return the most likely priors behind `predicted`, by EM over the confusion matrix of `truth` and `pred`."""
    size = len(predicted)
    # The confusion matrix, sparse: each entry's true class, predicted class and P(predicted | true).
    pairs, counts = np.unique(truth * size + pred, return_counts=True)
    diagonal = np.tile(np.arange(size), (2, 1))
    rows, columns = np.hstack([np.divmod(pairs, size), diagonal])
    weights = np.concatenate([counts, np.full(size, _PSEUDO_COUNT)])
    confusion = weights / np.bincount(rows, weights)[rows]

    priors = np.full(size, 1 / size)
    for _ in range(5 * _STEPS):
        joint = priors[rows] * confusion
        explained = np.bincount(columns, joint).clip(1e-300)
        priors = np.bincount(rows, joint / explained[columns] * predicted[columns]).astype(np.float64)
    return priors


def _normalised(values: NDArray[np.float64]) -> Priors:
    return values / float(values.sum())
