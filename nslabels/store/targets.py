"""What a manifest teaches: each image's target, rebuilt from the labels and corrections that it pins."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.options.training import SMOOTHING
from nslabels.store import Store, tables
from nslabels.store.images import Images
from nslabels.store.labels import class_index_map, open_labels, probabilities
from nslabels.store.records import Manifest


@dataclass(frozen=True, kw_only=True)
class TargetRule:
    """How stored labels become targets. Smoothing applies to hard and human labels, never to soft ones."""

    classes: int
    hard: bool = False
    temperature: float = 1.0
    smoothing: float = SMOOTHING
    factors: list[float] | None = None  # the manifest's alignment

    def targets(self, labels: pa.Table | pa.RecordBatch) -> NDArray[np.float32]:
        """(n, classes) from `Targets.labels`, each row summing to 1."""
        top_ids, top_probs = tables.matrix(labels["top_ids"]), tables.matrix(labels["top_probs"]).clip(1e-30)
        if self.factors:
            scaled = top_probs * np.array(self.factors)[top_ids]
            order = np.argsort(-scaled, axis=1, stable=True)
            scaled *= top_probs.sum(1, keepdims=True) / scaled.sum(1, keepdims=True)
            top_ids, top_probs = (np.take_along_axis(x, order, 1) for x in (top_ids, scaled.astype(np.float32)))
        # An imported confidence can be below an even share of the rest, and its label must still lead.
        soft = np.minimum(probabilities(top_ids, top_probs, self.classes), top_probs[:, :1])
        # Scaling the top to 1 first keeps a low temperature from underflowing a whole row.
        soft = (soft / top_probs[:, :1]) ** (1 / self.temperature)
        targets: NDArray[np.float32] = soft / soft.sum(1, keepdims=True)
        human = labels["human_label_id"].fill_null(-1).to_numpy()
        label_ids, certain = np.where(human < 0, top_ids[:, 0], human), (human >= 0) | self.hard
        targets[certain] = one_hot(label_ids[certain], self.classes, self.smoothing)
        return targets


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
        iteration = replace(store.iteration(manifest.iteration), version=manifest.labels_version)
        self.classes = store.classes(iteration.classes)
        self.rule = TargetRule(
            classes=len(self.classes), hard=hard, temperature=temperature, smoothing=smoothing, factors=manifest.factors
        )
        self._labels = tables.ById(open_labels(store, iteration))
        self._human = human_labels(Images(store, manifest.images_version), self.classes)

    def __call__(self, ids: tables.Ids) -> NDArray[np.float32]:
        return self.rule.targets(self.labels(ids))

    def labels(self, ids: tables.Ids) -> pa.Table:
        human = self._human["label_id"].take(pc.index_in(ids, self._human["id"]))
        return self._labels.take(ids, ["top_ids", "top_probs"]).append_column("human_label_id", human)


def one_hot(label_ids: tables.Ids, classes: int, smoothing: float) -> NDArray[np.float32]:
    targets = np.full((len(label_ids), classes), smoothing / classes, np.float32)
    targets[np.arange(len(label_ids)), label_ids] += 1 - smoothing
    return targets


def human_labels(images: Images, classes: list[str]) -> pa.Table:
    """`id` and `label_id`, in id order. A class that is not in `classes` is -1."""
    rows = images.read(["human_label", "split"], "human_label IS NOT NULL").filter(pc.field("split") == "unlabeled")
    label_ids = class_index_map(rows["human_label"].to_pylist(), classes)
    return pa.table({"id": rows["id"], "label_id": pa.array(label_ids, pa.int32())})
