"""`distance`: how far an image's cached features are from the labelled images', and from where on it is foreign."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nslabels.store.features import FeatureTable, Matrix
from nslabels.store.images import Images
from nslabels.store.tables import Ids

_USUAL_QUANTILE = 0.95
_SHRINKAGE = 0.03  # a few labelled images leave most directions with no spread at all
_FOLDS = 10
_MIN_FOR_USUAL = 8  # labelled images
_MAX_LABELED = 10_000  # to measure from: more cost time for each pool image, and change little
_ROWS_AT_ONCE = 1024
_MIN_VAL = 30
_MIN_SHARE = 0.15  # of the pool: fewer foreign images do less harm than losing the hardest true ones
_MAX_SHARE = 0.75  # above this, it is the pool itself that is another domain


@dataclass(frozen=True)
class ForeignLimit:
    """The distance beyond which an image is unlike the labelled ones, and the share of the pool that is."""

    distance: float
    share: float
    applies: bool  # whether to leave those images out

    @property
    def too_many(self) -> bool:
        return self.share > _MAX_SHARE


def foreign_limit(pool: NDArray[Any], val: NDArray[Any], usual: float | None, labeled: int) -> ForeignLimit | None:
    """Judge a pool by its distances, or by evenly spaced quantiles of them. Return None with too little to go by.

    The limit comes from the distances of `val`, or if those are few from `usual`, which `labeled` images gave.
    """
    few_val = len(val) < _MIN_VAL
    limit = usual if few_val else float(np.quantile(val, _USUAL_QUANTILE))
    if limit is None:
        return None
    share = float((pool > limit).mean()) if len(pool) else 0.0
    if not max(_MIN_SHARE, _share_by_chance(labeled if few_val else len(val))) < share <= _MAX_SHARE:
        return ForeignLimit(limit, share, applies=False)
    # A limit from few examples may cut into the true images. The gap between them and the foreign ones does not.
    gap = _otsu_threshold(pool)
    if few_val and gap > limit and (pool > gap).mean() > _MIN_SHARE:
        limit = gap
    return ForeignLimit(limit, float((pool > limit).mean()), applies=True)


def _share_by_chance(examples: int) -> float:
    """Return how much of a pool with no foreign image may lie beyond a limit that came from this many examples.

    The share beyond an order statistic has a beta distribution. About 1 draw of examples in 40 gives more than this.
    """
    mean = ((1 - _USUAL_QUANTILE) * (examples - 1) + 1) / (examples + 1)
    return mean + 2.5 * math.sqrt(mean * (1 - mean) / (examples + 2))


def _otsu_threshold(distances: NDArray[Any]) -> float:
    """Return the distance that best splits these in two, by Otsu's method on the logarithms of their percentiles."""
    logs = np.log(np.percentile(distances, range(1, 100)).clip(1e-6))
    between = [cut * (len(logs) - cut) * (logs[cut:].mean() - logs[:cut].mean()) ** 2 for cut in range(1, len(logs))]
    best = int(np.argmax(between))
    return float(np.exp(logs[best : best + 2].mean()))


class Distances:
    """Measures images against the labelled images of one version of the store. Some of those must have features."""

    def __init__(self, images: Images, features: FeatureTable) -> None:
        self._images = images
        self._features = features
        ids = images.labeled()["id"].to_numpy()
        ids = ids[features.has(ids)]
        step = (len(ids) - 1) // _MAX_LABELED + 1
        self._labeled = _unit(features.take(ids[::step], features.record.distance_layer))
        self._nearest = NearestMahalanobis(self._labeled)

    def of(self, ids: Ids) -> Matrix:
        """Return each image's distance, or NaN for one that has no features."""
        distances = np.full(len(ids), np.nan, np.float32)
        known = self._features.has(ids)
        batches = self._features.batches(self._features.record.distance_layer, ids[known])
        distances[known] = np.concatenate([distances[:0], *(self._nearest(_unit(values)) for _, values in batches)])
        return distances

    def foreign(self, ids: Ids) -> NDArray[np.bool_]:
        """Return which of `ids`, the pool or an even sample of it, `--in-domain` would leave out: none, unless many."""
        pool = self.of(ids)
        val = self.of(self._images.with_labels("val")["id"].to_numpy())
        limit = foreign_limit(pool[~np.isnan(pool)], val[~np.isnan(val)], self.usual(), len(self._labeled))
        return pool > limit.distance if limit and limit.applies else np.zeros(len(ids), bool)

    def usual(self) -> float | None:
        """Return the distance within which 95% of the labelled images are of the others, by cross-validation."""
        labeled = self._labeled
        if len(labeled) < _MIN_FOR_USUAL:
            return None
        fold = np.arange(len(labeled)) % _FOLDS
        distances = [NearestMahalanobis(labeled[fold != each])(labeled[fold == each]) for each in np.unique(fold)]
        return float(np.quantile(np.concatenate(distances), _USUAL_QUANTILE))


def _unit(values: Matrix) -> Matrix:
    unit: Matrix = values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-12)
    return unit


class NearestMahalanobis:
    """The Mahalanobis distance to the nearest of some vectors, as a root mean square over the dimensions.

    It counts most the directions in which those vectors do not vary, which is where foreign images differ.
    """

    def __init__(self, vectors: Matrix) -> None:
        self._centre = vectors.mean(0)
        centred = (vectors - self._centre).astype(np.float64)
        spread, directions = np.linalg.eigh(centred.T @ centred / len(centred))
        variance = spread + _SHRINKAGE * spread.mean() + 1e-12
        self._whiten = (directions / np.sqrt(variance * len(variance))).astype(np.float32)
        self._known = (vectors - self._centre) @ self._whiten
        self._squares = np.square(self._known).sum(1)

    def __call__(self, vectors: Matrix) -> Matrix:
        whitened = (vectors - self._centre) @ self._whiten
        nearest = np.empty(len(vectors), np.int64)
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            # |a - b|^2 is |a|^2 + |b|^2 - 2ab, and the first term is the same for every b.
            rows = slice(start, start + _ROWS_AT_ONCE)
            nearest[rows] = (self._squares - 2 * whitened[rows] @ self._known.T).argmin(1)
        distances: Matrix = np.linalg.norm(whitened - self._known[nearest], axis=1)
        return distances
