"""A bounded sample of a store's images in memory, with all that can be worked out before their labels are known."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nslabels.active import coverage
from nslabels.active.coverage import Mask, Rows
from nslabels.heads import ensemble
from nslabels.heads.ensemble import Labels, SampleLabels, Setting
from nslabels.heads.graph import Layer, Matrix, unit

_REACH = 0.85  # of the smoothing over the graph, before images are compared
# Two images are near-identical within this share of the distance that holds a typical image's nearest 5% of the rest.
_TWIN_DISTANCE = 0.12
_FINAL_WEIGHT = 0.4  # before any label, the first layer, which is `final`, has this besides its share of the rest
_WEIGHTS_MOVED = 0.2
_PROBES = 200  # images, to measure that distance
_ROWS_AT_ONCE = 1024


class _Kernel(NamedTuple):
    weights: Matrix  # of the layers
    similarity: Matrix
    rarity: Matrix  # an image with few near it counts for more, or rare classes would be picked last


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
        self._kernel: _Kernel | None = None

    def classify(self, rows: Rows, labels: Labels, classes: int, setting: Setting | None = None) -> SampleLabels:
        """Classify every image, given the `labels` of `rows`. Their own probabilities are cross-validated, or NaN."""
        order = np.concatenate([rows, np.setdiff1d(np.arange(self.size), rows)])
        answer = ensemble.label_sample(self._in_order(order), labels, classes, setting=setting)
        probabilities = np.empty_like(answer.probabilities)
        probabilities[order] = answer.probabilities
        probabilities[rows] = answer.held_out
        return replace(answer, probabilities=probabilities)

    def choose(self, count: int, decided: Rows, free: Mask, answer: SampleLabels | None) -> Rows:
        """Return up to `count` of the `free` rows that are most worth labelling, the best first."""
        weights = np.full(len(self._layers), (1 - _FINAL_WEIGHT) / len(self._layers), np.float32)
        weights[0] += _FINAL_WEIGHT
        kernel = self._kernel_for(np.array(answer.setting.weights, np.float32) if answer else weights)
        doubt = 1 - coverage.margins(np.nan_to_num(answer.probabilities)) if answer else 1
        need = kernel.rarity * doubt
        need[decided] = 0
        return coverage.herd(kernel.similarity, self._twins, need, decided, free, count)

    def _in_order(self, order: Rows) -> list[Layer]:
        return [_Remembered(*each, order) for each in zip(self._layers, self._smoothed, strict=True)]

    def _kernel_for(self, weights: Matrix) -> _Kernel:
        """Return the kernel for these weights of the layers, or the last one if its weights are close."""
        kernel = self._kernel
        if kernel is None or np.abs(kernel.weights - weights).sum() > _WEIGHTS_MOVED:
            layers = zip(self._in_order(np.arange(self.size)), np.sqrt(weights), strict=True)
            parts = [scale * unit(layer.smooth(layer.features, _REACH)) for layer, scale in layers if scale]
            similarity = coverage.kernel(np.hstack(parts))
            kernel = self._kernel = _Kernel(weights, similarity, np.vecdot(similarity, similarity) ** -0.5)
        return kernel

    @cached_property
    def _twins(self) -> Mask:
        """For each pair of images, whether they are near-identical."""
        joined = unit(np.hstack([layer.features for layer in self._layers]))
        distances = np.sort(1 - joined[:: self.size // _PROBES + 1] @ joined.T)
        usual = np.median(distances[:, min(max(3, self.size // 20), self.size - 1)])
        limit = 1 - max(_TWIN_DISTANCE * usual, 1e-5)
        blocks = range(0, self.size, _ROWS_AT_ONCE)
        return np.vstack([joined[start : start + _ROWS_AT_ONCE] @ joined.T > limit for start in blocks])
