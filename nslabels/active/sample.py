"""A bounded sample of a store's images in memory, with all that can be worked out before their labels are known."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nslabels.active import coverage
from nslabels.active.coverage import Mask, Rows
from nslabels.heads import ensemble
from nslabels.heads.ensemble import Labels
from nslabels.heads.graph import Layer, Matrix, unit

_TWIN_COSINE = 0.9995


class _Remembered(Layer):
    """This is a layer with its rows in another order. It shares the smoothed features, which cost most of a fit."""

    def __init__(self, layer: Layer, smoothed: dict[float, Matrix], order: Rows) -> None:
        self.features = layer.features[order]
        self._layer = layer
        self._smoothed = smoothed
        self._order = order

    def smooth(self, values: Matrix, reach: float) -> Matrix:
        assert values is self.features
        if reach not in self._smoothed:
            self._smoothed[reach] = self._layer.smooth(self._layer.features, reach)
        return self._smoothed[reach][self._order]


class Sample:
    """This is the features of some images, a matrix for each layer, and their graph of nearest neighbours."""

    def __init__(self, raw: Sequence[Matrix], classes: int) -> None:
        self.size = len(raw[0])
        self._layers = ensemble.make_layers(list(raw), classes)
        self._smoothed: list[dict[float, Matrix]] = [{} for _ in raw]

    def classify(self, rows: Rows, labels: Labels, classes: int) -> Matrix:
        """Return each image's class probabilities, given the `labels` of `rows`. Theirs are cross-validated, or NaN."""
        order = np.concatenate([rows, np.setdiff1d(np.arange(self.size), rows)])
        layers: list[Layer] = [_Remembered(*each, order) for each in zip(self._layers, self._smoothed, strict=True)]
        answer = ensemble.label_sample(layers, labels, classes)
        probabilities = np.empty_like(answer.probabilities)
        probabilities[order] = answer.probabilities
        probabilities[rows] = answer.held_out
        return probabilities

    def choose(self, count: int, decided: Rows, free: Mask, probabilities: Matrix | None) -> Rows:
        """Return up to `count` of the `free` rows that are most worth labelling, the best first."""
        need = np.ones(self.size, np.float32)
        if probabilities is not None:
            top = np.partition(np.nan_to_num(probabilities), -2, axis=1)
            need = 1 - (top[:, -1] - top[:, -2])
        free = free & ~self._twins(decided)
        return coverage.herd(self._similarity, need, decided, free, count, lambda row: self._twins(np.array([row])))

    def _twins(self, rows: Rows) -> Mask:
        twins: Mask = (self._joined[rows] @ self._joined.T > _TWIN_COSINE).any(0)
        return twins

    @cached_property
    def _joined(self) -> Matrix:
        return unit(np.hstack([layer.features for layer in self._layers]))

    @cached_property
    def _similarity(self) -> Matrix:
        return coverage.kernel(self._joined)
