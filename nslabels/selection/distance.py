"""`distance`: how far an image's cached features are from those of the labelled images."""

import numpy as np

from nslabels.store.features import FeatureTable, Matrix
from nslabels.store.images import Images
from nslabels.store.tables import Ids

USUAL_QUANTILE = 0.95
_SHRINKAGE = 0.03  # a few labelled images leave most directions with no spread at all
_FOLDS = 10
_MIN_FOR_USUAL = 8  # labelled images
_MAX_LABELED = 10_000  # to measure from: more cost time for each pool image, and change little
_ROWS_AT_ONCE = 1024


class Distances:
    """Measures images against the labelled images of one version of the store."""

    def __init__(self, images: Images, features: FeatureTable) -> None:
        self._features = features
        ids = images.labeled()["id"].to_numpy()
        ids = ids[features.has(ids)]
        self._labeled = self._unit_vectors(ids[:: (len(ids) - 1) // _MAX_LABELED + 1])
        self._nearest = NearestMahalanobis(self._labeled)

    def of(self, ids: Ids) -> Matrix:
        """Return each image's distance, or NaN for one that has no features."""
        distances = np.full(len(ids), np.nan, np.float32)
        known = self._features.has(ids)
        distances[known] = self._nearest(self._unit_vectors(ids[known]))
        return distances

    def usual(self) -> float | None:
        """Return the distance within which 95% of the labelled images are of the others, by cross-validation."""
        labeled = self._labeled
        if len(labeled) < _MIN_FOR_USUAL:
            return None
        fold = np.arange(len(labeled)) % _FOLDS
        distances = [NearestMahalanobis(labeled[fold != each])(labeled[fold == each]) for each in np.unique(fold)]
        return float(np.quantile(np.concatenate(distances), USUAL_QUANTILE))

    def _unit_vectors(self, ids: Ids) -> Matrix:
        values = self._features.take(ids, self._features.record.distance_layer)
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
