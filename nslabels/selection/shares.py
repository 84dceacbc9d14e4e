"""Estimating which share of the pool each class really has."""

import numpy as np
from numpy.typing import NDArray

from nslabels.store import tables

_SAMPLE_VALUES = 2_000_000


def estimate_shares(labels: tables.Table, unselectable: tables.Ids, classes: int, top_k: int) -> NDArray[np.float64]:
    rows = labels.count_rows()
    sample = np.sort(np.random.default_rng(0).choice(rows, min(rows, _SAMPLE_VALUES // top_k), replace=False))
    found = labels.take(sample, columns=["id", "top_ids", "top_probs"])
    pool = ~np.isin(found["id"].to_numpy(), unselectable)
    ids, probs = tables.matrix(found["top_ids"])[pool], tables.matrix(found["top_probs"])[pool]
    mass = np.bincount(ids.ravel(), probs.ravel(), classes)
    return mass / mass.sum()
