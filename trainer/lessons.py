"""What a model learns from: the labelled images and a manifest's, each with targets and weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.selection.leaks import require_trainable
from nslabels.store import Store, tables
from nslabels.store.images import KNOWN, TRAINABLE, Images
from nslabels.store.labels import class_index_map
from nslabels.store.manifests import open_manifest
from nslabels.store.records import Iteration, Manifest
from nslabels.store.tables import Ids
from nslabels.store.targets import Targets, one_hot
from nslabels.vision.distributed import Ranks

_MAX_HELD_TARGETS = 1 << 24  # probabilities


@dataclass(frozen=True, kw_only=True)
class Lessons:
    ids: Ids  # (n,)
    ends: Ids  # the running total of their repeats
    weights: NDArray[np.float32]
    targets: Callable[[Ids], NDArray[np.float32]]  # rows -> (len(rows), classes)

    def digest(self) -> str:
        """Of the images and what they teach."""
        digest = xxhash.xxh3_64(self.ids.tobytes())
        for start in range(0, len(self.ids), 256):
            digest.update(self.targets(np.arange(start, min(start + 256, len(self.ids)))).argmax(1).tobytes())
        return digest.hexdigest()


def labeled(images: Images, classes: list[str], smoothing: float, *, corrected: bool) -> Lessons | None:
    """With `corrected`, the pool images that people have labelled count too, if there is a labelled set."""
    rows = images.read(["true_label", "human_label"], KNOWN if corrected and images.has(TRAINABLE) else TRAINABLE)
    label_ids = class_index_map(pc.coalesce(rows["human_label"], rows["true_label"]).to_pylist(), classes)
    rows, label_ids = rows.filter(label_ids >= 0), label_ids[label_ids >= 0]
    if not len(rows):
        return None
    return Lessons(
        ids=rows["id"].to_numpy(),
        ends=np.arange(len(rows)) + 1,
        weights=np.ones(len(rows), np.float32),
        targets=lambda some: one_hot(label_ids[some], len(classes), smoothing),
    )


def pseudo_labeled(
    store: Store, manifest: Manifest, teaching: dict[str, Any], ranks: Ranks, reporter: Reporter
) -> Lessons:
    """`teaching` is the options of `Targets`."""
    ids, repeats, weights = tables.arrays(open_manifest(store, manifest), ["id", "repeats", "weight"])
    targets = Targets(store, manifest, **teaching)
    ranks.run_on_rank0(lambda: require_trainable(store, manifest, ids, reporter))
    whole = targets(ids) if len(ids) * len(targets.classes) <= _MAX_HELD_TARGETS else None
    return Lessons(
        ids=ids,
        ends=repeats.cumsum(out=repeats),
        weights=weights,
        targets=lambda some: targets(ids[some]) if whole is None else whole[some],
    )


def classes_for(images: Images, source: Iteration | None) -> list[str]:
    """The classes of a student of `source`, in its order; or else of a teacher."""
    if source:
        classes = images.store.classes(source.classes)
        images.require_classes(classes, "The manifest", "Train a new teacher, then run `infer` and `query` again.")
        return classes
    classes = sorted(images.class_counts())
    require(
        len(classes) > 1,
        f"A teacher needs labelled images of two classes or more, and the store has {len(classes)}. "
        "Add them with `nslabels add FOLDER --as labeled`, or pass a manifest.",
    )
    return classes
