"""What a model learns from: the labelled images and a manifest's, each with targets and weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from nslabels.progress import Reporter
from nslabels.selection.checking import usable_rows
from nslabels.selection.targets import Targets, one_hot
from nslabels.store import Store
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.labels import translation
from nslabels.store.records import Manifest
from nslabels.store.tables import Ids


@dataclass(frozen=True, kw_only=True)
class Lessons:
    ids: Ids  # (n,)
    repeats: Ids
    weights: NDArray[np.float32]
    targets: Callable[[Ids], NDArray[np.float32]]  # rows -> (len(rows), classes)

    def digest(self) -> str:
        """Of the images and what they teach."""
        digest = xxhash.xxh3_64(self.ids.tobytes())
        for start in range(0, len(self.ids), 256):
            digest.update(self.targets(np.arange(start, min(start + 256, len(self.ids)))).argmax(1).tobytes())
        return digest.hexdigest()


def labeled(images: Images, classes: list[str], smoothing: float) -> Lessons | None:
    rows = images.read(["true_label"], TRAINABLE)
    if not len(rows):
        return None
    label_ids = translation(rows["true_label"].to_pylist(), classes)
    return Lessons(
        ids=rows["id"].to_numpy(),
        repeats=np.ones(len(rows), np.int64),
        weights=np.ones(len(rows), np.float32),
        targets=lambda some: one_hot(label_ids[some], len(classes), smoothing),
    )


def pseudo_labeled(store: Store, manifest: Manifest, targets: Targets, reporter: Reporter) -> Lessons:
    rows = usable_rows(store, manifest, ["id", "repeats", "weight"], reporter)
    ids = rows["id"].to_numpy()
    return Lessons(
        ids=ids,
        repeats=rows["repeats"].to_numpy(),
        weights=rows["weight"].to_numpy(),
        targets=lambda some: targets(ids[some]),
    )
