"""Estimating which share of the pool each class really has, and aligning a teacher's labels to such shares."""

import numpy as np
from numpy.typing import NDArray

from nslabels.store import lineage, tables
from nslabels.store.images import Images
from nslabels.store.labels import on_val, open_labels
from nslabels.store.records import Iteration

Shares = NDArray[np.float64]

# Each class counts as this many more val images that the teacher got right, so a small val split corrects little.
_TRUST = 10
_ENOUGH_VAL = 10  # images a class
_STEPS = 40
# Teachers are too modest, from noise and label smoothing. Probabilities are squared before their mass is counted.
_SHARPEN = 2
_SAMPLE = 200  # rows a class
_MIN_SAMPLE, _MAX_SAMPLE = 10_000, 200_000


class Sample:
    """The top classes and sharpened probabilities of an even sample of an iteration's pool images."""

    def __init__(self, labels: tables.Table, unselectable: tables.Ids, classes: int) -> None:
        total, wanted = labels.count_rows(), int(np.clip(_SAMPLE * classes, _MIN_SAMPLE, _MAX_SAMPLE))
        size = min(total, wanted * total // max(1, total - len(unselectable)) + 1)
        rows = labels.take(np.linspace(0, total - 1, size).round().astype(np.int64), ["id", "top_ids", "top_probs"])
        pooled = ~np.isin(rows["id"].to_numpy(), unselectable)
        rows = rows.filter(pooled) if pooled.any() else rows
        self._ids, self._classes = tables.matrix(rows["top_ids"]).astype(np.intp), classes
        self._probs = tables.matrix(rows["top_probs"]).astype(np.float64).clip(1e-30) ** _SHARPEN

    @property
    def doubt(self) -> float:
        """The error rate that the teacher expects of itself."""
        return float(1 - (self._probs[:, 0] / self._probs.sum(1)).mean())

    def mass(self, factors: Shares) -> Shares:
        """Each class's share, once every image's probabilities are multiplied by `factors` and sum to 1 again."""
        scaled = self._probs * factors[self._ids]
        scaled *= 1 / np.einsum("ij->i", scaled)[:, None]
        return np.bincount(self._ids.ravel(), scaled.ravel(), self._classes) / len(scaled)

    def factors(self, shares: Shares) -> list[float]:
        """What to multiply the teacher's probabilities by, so that the classes get `shares` (Sinkhorn's scaling)."""
        factors = np.ones(self._classes)
        for _ in range(_STEPS):
            factors = (factors * shares / self.mass(factors).clip(1e-9)).clip(1e-6, 1e6)
        return [float(f"{factor:.5g}") for factor in factors ** (1 / _SHARPEN)]

    def shifted(self, prior: Shares) -> Shares:
        """The most likely shares, for a teacher that learnt under `prior` (EM for prior shift)."""
        shares = prior
        for _ in range(_STEPS):
            shares = self.mass(shares.clip(1e-9) / prior)
        return shares


def labeled_shares(images: Images, classes: list[str]) -> Shares:
    """Equal, if there are no labelled images."""
    counts = images.class_counts()
    found = np.array([max(1, counts[name]) for name in classes], np.float64)
    return _summing_to_one(found)


def estimate(
    images: Images, iteration: Iteration, labels: tables.ById, predicted: Shares, unselectable: tables.Ids
) -> Shares:
    """The pool's shares. `predicted` is those that the teacher gives it.

    They are taken to be the labelled set's, unless they differ by more than the teacher's mistakes can explain.
    """
    store, classes = images.store, images.store.classes(iteration.classes)
    prior = labeled_shares(images, classes)
    truth, said = on_val(images, labels, classes)
    known = truth >= 0
    checked = known.sum() / len(classes)
    if checked >= _ENOUGH_VAL:
        shares, error = estimate_label_shift(predicted, truth[known], said[known]), float((truth != said)[known].mean())
    elif iteration.top_k == 1:
        return predicted
    else:
        # With nothing to check it against, a student's estimate drifts. Its first teacher's does not.
        first = lineage.first_iteration(store, iteration)
        same = first.complete and (first.classes, first.id_digest) == (iteration.classes, iteration.id_digest)
        sample = Sample(open_labels(store, first) if same else labels.table, unselectable, len(classes))
        shares, error, checked = sample.shifted(prior), sample.doubt, 0
    if not images.class_counts():
        return shares
    return shrink_to_prior(np.maximum(shares, predicted / 4).clip(1e-3 * prior), prior, error, checked)


def shrink_to_prior(shares: Shares, prior: Shares, error: float, checked: float) -> Shares:
    """Pull `shares` towards `prior`, as far as the noise of a teacher `checked` on that many images a class reaches."""
    gaps = np.log(shares / prior)
    gaps -= gaps.mean()
    noise = 2 * error / (max(1 - error, 0.05) ** 2 * (checked + 3))
    return _summing_to_one(prior * np.exp(gaps * max(0, 1 - (noise / max((gaps**2).mean(), 1e-12)) ** 2)))


def _summing_to_one(values: Shares) -> Shares:
    return values / float(values.sum())


def estimate_label_shift(predicted: Shares, truth: tables.Ids, said: tables.Ids) -> Shares:
    """The most likely true shares behind `predicted`, for a teacher that `said` these of images of classes `truth`."""
    size = len(predicted)
    # The confusion matrix, sparse: each entry's true class, predicted class and P(predicted | true).
    pairs, counts = np.unique(truth * size + said, return_counts=True)
    rows, columns = np.hstack([np.divmod(pairs, size), np.tile(np.arange(size), (2, 1))])
    weights = np.concatenate([counts, np.full(size, _TRUST)])
    confusion = weights / np.bincount(rows, weights)[rows]

    shares = np.full(size, 1 / size)
    for _ in range(5 * _STEPS):
        joint = shares[rows] * confusion
        explained = np.bincount(columns, joint).clip(1e-300)
        shares = np.bincount(rows, joint / explained[columns] * predicted[columns]).astype(np.float64)
    return shares
