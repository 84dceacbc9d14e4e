"""What a model learns from: the labelled images and a manifest's, each with targets and weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.selection.targets import Targets, one_hot
from nslabels.store import manifests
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


def pseudo_labeled(images: Images, manifest: Manifest, targets: Targets) -> Lessons:
    rows = manifests.open_manifest(images.store, manifest).to_table(columns=["id", "repeats", "weight"])
    ids = rows["id"].to_numpy()
    barred = images.ids("NOT selectable AND (excluded IS NULL OR excluded = 'leak')")
    stale = (ids[np.searchsorted(ids, barred).clip(max=len(ids) - 1)] == barred).sum()
    require(
        not stale,
        f"{stale:,} of the manifest's images have been held out, labelled or retired since it was made. "
        f"Make it again: {manifests.redo_command(manifest)}",
    )
    return Lessons(
        ids=ids,
        repeats=rows["repeats"].to_numpy(),
        weights=rows["weight"].to_numpy(),
        targets=lambda some: targets(ids[some]),
    )
