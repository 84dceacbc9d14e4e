"""Smoothing features over a graph of nearest neighbours, which is how the pool helps a few labels."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Matrix = NDArray[np.float32]

_NEIGHBOURS = 15
_STEPS = 12
_ROWS_AT_ONCE = 1024
# Components are divided by their variance to these powers, where 0.5 would whiten them fully. Partial whitening stops
# a few strong directions, such as the background, from deciding who the neighbours are.
_FEATURE_POWER = 0.1
_GRAPH_POWER = 0.25


class Layer:
    """One layer's features for a sample of images, as unit vectors of `width` principal components."""

    def __init__(self, raw: Matrix, width: int) -> None:
        centred = unit(raw - raw.mean(0))
        variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))
        self._components = centred @ directions[:, -width:]
        self._scales = variances[-width:].clip(0) + 0.1 * variances.mean() + 1e-12  # or empty directions would blow up
        self.features = unit(self._components / self._scales**_FEATURE_POWER)

    @cached_property
    def graph(self) -> sparse.csr_array:
        return _knn_graph(unit(self._components / self._scales**_GRAPH_POWER))

    def smooth(self, values: Matrix, reach: float) -> Matrix:
        """Mix each row with its neighbours' rows, by personalised PageRank. A walk goes on with probability `reach`.

        On one-hot labels this is label spreading (Zhou et al. 2004). On features it is embedding propagation
        (Rodriguez et al. 2020), which reads no label, so that cross-validating a head on the result is fair.
        """
        smoothed = values
        for _ in range(_STEPS if reach else 0):
            smoothed = reach * (self.graph @ smoothed) + (1 - reach) * values
        return smoothed


def unit(rows: Matrix) -> Matrix:
    scaled: Matrix = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)
    return scaled


def _knn_graph(rows: Matrix) -> sparse.csr_array:
    """Return the symmetric graph of nearest neighbours, weighted by the cube of the cosine and normalised by degree."""
    count = len(rows)
    k = int(np.clip(count // 20, 1, _NEIGHBOURS))  # in a small sample, more would reach into other classes
    neighbours = np.empty((count, k), np.intp)
    cosines = np.empty((count, k), np.float32)
    for start in range(0, count, _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        similarity = rows[block] @ rows.T
        np.fill_diagonal(similarity[:, start:], -1)
        neighbours[block] = np.argpartition(similarity, -k, axis=1)[:, -k:]
        cosines[block] = np.take_along_axis(similarity, neighbours[block], 1)
    weights = sparse.csr_array(
        (cosines.clip(0).ravel() ** 3, neighbours.ravel(), np.arange(count + 1) * k), (count, count)
    )
    weights = weights + weights.T
    scale = sparse.diags_array(1 / np.sqrt(weights.sum(1) + 1e-9))
    return (scale @ weights @ scale).astype(np.float32).tocsr()
