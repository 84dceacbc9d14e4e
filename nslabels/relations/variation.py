"""The total variation between two iterations' soft labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nslabels.store.labels import rest_share, translation

TopK = tuple[NDArray[Any], NDArray[Any]]  # ids and probabilities, each (n, k)


class Variation:
    """Compares top-k labels under two class lists, matched by name, without rebuilding whole distributions."""

    def __init__(self, classes_a: list[str], classes_b: list[str]) -> None:
        union = list(dict.fromkeys(classes_a + classes_b))
        self._sizes = len(classes_a), len(classes_b)
        self._b_in_union = translation(classes_b, union)
        self._in_a, self._in_b = translation(union, classes_a) >= 0, translation(union, classes_b) >= 0
        self._shared = len(classes_a) + len(classes_b) - len(union)

    def __call__(self, a: TopK, b: TopK) -> NDArray[np.float64]:
        probs_a, probs_b = a[1].astype(np.float64), b[1].astype(np.float64)
        rest_a, rest_b = rest_share(probs_a, self._sizes[0]), rest_share(probs_b, self._sizes[1])
        # The distance if every class had just its side's rest share...
        only_a, only_b = (size - self._shared for size in self._sizes)
        flat = self._shared * abs(rest_a - rest_b) + only_a * rest_a + only_b * rest_b
        # ...corrected for the classes in either top k. Sorting makes neighbours of those that are in both.
        ids = np.hstack([a[0], self._b_in_union[b[0]]])
        order = ids.argsort(1)
        ids = np.take_along_axis(ids, order, 1)
        excess = np.take_along_axis(np.hstack([probs_a - rest_a, rest_b - probs_b]), order, 1)
        twice = ids[:, 1:] == ids[:, :-1]
        excess[:, :-1] += excess[:, 1:] * twice
        excess[:, 1:] *= ~twice
        gap = rest_a * self._in_a[ids] - rest_b * self._in_b[ids]
        distance: NDArray[np.float64] = (flat[:, 0] + (abs(gap + excess) - abs(gap)).sum(1)) / 2
        return distance.clip(0, 1)
