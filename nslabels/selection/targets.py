"""What a manifest teaches: each image's target, rebuilt from the labels that it pins."""

import numpy as np
from numpy.typing import NDArray

from nslabels.store import Store, tables
from nslabels.store.labels import open_labels, probabilities
from nslabels.store.records import Manifest

SMOOTHING = 0.1


class Targets:
    """Rebuilds targets by image id, over the iteration's `classes`. Safe to share between threads."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        *,
        hard: bool = False,
        temperature: float = 1.0,
        smoothing: float = SMOOTHING,
    ) -> None:
        iteration = store.iteration(manifest.iteration)
        self.classes = store.classes(iteration.classes)
        self._labels = tables.ById(open_labels(store, iteration))
        self._hard, self._temperature, self._smoothing = hard, temperature, smoothing

    def __call__(self, ids: tables.Ids) -> NDArray[np.float32]:
        """(n, classes), each row summing to 1. Smoothing applies to hard labels only."""
        if self._hard:
            label_ids = self._labels.take(ids, ["label_id"])["label_id"].to_numpy()
            return one_hot(label_ids, len(self.classes), self._smoothing)
        rows = self._labels.take(ids, ["top_ids", "top_probs"])
        soft = probabilities(tables.matrix(rows["top_ids"]), tables.matrix(rows["top_probs"]), len(self.classes))
        # Scaling the top to 1 first keeps a low temperature from underflowing a whole row.
        soft = (soft / soft.max(1, keepdims=True)) ** (1 / self._temperature)
        targets: NDArray[np.float32] = soft / soft.sum(1, keepdims=True)
        return targets


def one_hot(label_ids: tables.Ids, classes: int, smoothing: float) -> NDArray[np.float32]:
    targets = np.full((len(label_ids), classes), smoothing / classes, np.float32)
    targets[np.arange(len(label_ids)), label_ids] += 1 - smoothing
    return targets
