"""Choosing images so that every doubtful image has a labelled one near it: uncertainty herding (Bae et al. 2025)."""

import numpy as np
from numpy.typing import NDArray

from nslabels.heads.graph import Matrix

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]
_SHARPNESS = 3.5  # of the Gaussian kernel: from 2 to 4, accuracy is the same to within half a point
_ROWS_AT_ONCE = 64  # which stay in the CPU's cache


def kernel(features: Matrix) -> Matrix:
    """Return how well each image stands for each other, from 0 to 1. `features` are unit vectors."""
    similarity: Matrix = features @ features.T
    similarity -= 1
    similarity *= _SHARPNESS
    return np.exp(similarity, out=similarity)


def margins(scores: Matrix) -> Matrix:
    """Return how far each row's highest score is above its next."""
    top = np.partition(scores, -2, axis=1)
    return top[:, -1] - top[:, -2]


def herd(similarity: Matrix, twins: Mask, need: Matrix, covered: Rows, free: Mask, count: int) -> Rows:
    """Return up to `count` of the `free` rows, each the one that adds most to the coverage of those before it.

    The coverage is the sum, over all images, of an image's `need` times its `similarity` to the nearest of those that
    are `covered` or chosen. None of their `twins` is chosen.
    """
    nearest = similarity[covered].max(0, initial=0)
    everything = np.flatnonzero(need)
    gains = _gains(similarity, need, everything, nearest, np.ones_like(nearest))
    free = free & ~twins[covered].any(0)
    chosen: list[int] = []
    while len(chosen) < count and free.any():
        best = int(np.where(free, gains, -np.inf).argmax())
        chosen.append(best)
        free &= ~twins[best]
        free[best] = False
        nearer = np.maximum(nearest, similarity[best])
        gains -= _gains(similarity, need, np.flatnonzero((nearer > nearest) & (need > 0)), nearest, nearer)
        nearest = nearer
    return np.array(chosen, np.intp)


def _gains(similarity: Matrix, need: Matrix, rows: Rows, low: Matrix, high: Matrix) -> NDArray[np.float64]:
    """Return what choosing each image would add to the coverage of `rows`, counting from `low` up to `high`."""
    gains = np.zeros(len(similarity))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        block = similarity[some]
        gains += need[some] @ block.clip(low[some, None], high[some, None], out=block) - need[some] @ low[some]
    return gains
