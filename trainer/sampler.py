"""Which images a step sees. It follows from the step's number, and repeats are never expanded."""

import numpy as np
from numpy.typing import NDArray

from nslabels.store.tables import Ids

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Sampler:
    """An endless stream of rows. In each pass, row i comes up `ends[i] - ends[i - 1]` times, in a new order."""

    def __init__(self, ends: Ids, seed: list[int]) -> None:
        self._ends, self._seed = ends, seed
        self._total = int(self._ends[-1])
        self._half_bits = np.uint64(max(2, (self._total.bit_length() + 1) // 2))

    def rows(self, step: int, count: int) -> Ids:
        passes, places = np.divmod(np.arange(step * count, (step + 1) * count), self._total)
        for number in np.unique(passes):
            keys = np.random.SeedSequence([*self._seed, int(number)]).generate_state(6, np.uint64)
            places[passes == number] = self._shuffle(places[passes == number], keys)
        return np.searchsorted(self._ends, places, side="right")

    def _shuffle(self, places: Ids, keys: NDArray[np.generic]) -> Ids:
        """A permutation that needs no table: a Feistel network, applied again until the result is in range."""
        bits, values = self._half_bits, places.astype(np.uint64)
        outside = np.ones(len(values), bool)
        while outside.any():
            left, right = np.divmod(values[outside], np.uint64(1) << bits)
            for key in keys:
                mixed = (right + key) * _MIXER
                left, right = (right, left ^ (((mixed ^ (mixed >> np.uint64(32))) * _MIXER) >> (np.uint64(64) - bits)))
            values[outside] = (left << bits) | right
            outside = values >= self._total
        return values.astype(np.int64)
