"""What a selection chooses from: one iteration's labels, as people have corrected them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.relations.views import Views
from nslabels.store import tables
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration
from nslabels.store.targets import human_labels

_SET_ASIDE = {
    "group": "{:,} pool images are left out for being in a held-out group.",
    "near-copy": "{:,} pool images are left out as near-copies of val or test images.",
    "rejected": "{:,} pool images are left out because a person rejected them.",
    "retired": "{:,} pool images are left out as copies of retired ones.",
}


@dataclass(frozen=True, kw_only=True)
class Pool:
    labels: tables.ById
    unselectable: tables.Ids
    size: int  # the iteration's images that may be selected
    left_out: Counter[str]  # pool images, by why
    human: pa.Table  # id, label_id

    def shares(self, classes: int) -> NDArray[np.float64]:
        """Of the images that may be selected, by their labels."""
        human = self.human["id"].to_numpy()
        overruled = self.labels.take(tables.distinct(np.concatenate([self.unselectable, human])), ["label_id"])
        counted = (self.labels.positions(human) >= 0) & ~np.isin(human, self.unselectable)

        def tally(rows: pa.Table | pa.RecordBatch) -> tables.Ids:
            return np.bincount(rows["label_id"].drop_null().to_numpy(), minlength=classes)

        batches = self.labels.table.to_batches(["label_id"])
        counts = sum(map(tally, batches), tally(self.human.filter(counted)) - tally(overruled))
        return counts / self.size


def define_pool(views: Views, iteration: Iteration, far: pa.ChunkedArray | None, reporter: Reporter) -> Pool:
    """Define the relations `pool` and `unselectable`. The latter takes in the ids `far` too."""
    db, store, images = views.db, views.store, views.images
    labels = tables.ById(open_labels(store, iteration))
    barred = images.unselectable
    reasons = pc.value_counts(barred.filter(pc.equal(barred["split"], "unlabeled"))["excluded"]).to_pylist()
    left_out = Counter({reason["values"]: reason["counts"] for reason in reasons})

    human = human_labels(images, store.classes(iteration.classes))
    foreign = human.filter(pc.less(human["label_id"], 0))["id"]
    # A person's label outweighs a distance.
    distant = [] if far is None else far.filter(pc.invert(pc.is_in(far, human["id"]))).chunks
    unselectable = pa.chunked_array([*barred["id"].chunks, *foreign.chunks, *distant], pa.int64()).unique()
    size = iteration.images - int((labels.positions(unselectable.to_numpy()) >= 0).sum())
    require(
        size,
        f"Iteration {iteration.number} has no pool image to select"
        + (f" ({left_out['leak']:,} are copies of labelled, val or test images)" if left_out["leak"] else "")
        + ". Add unlabelled images with `nslabels add FOLDER`, then run `nslabels infer`.",
    )
    db.register("unselectable", pa.table({"id": unselectable}))
    rows = f"SELECT * EXCLUDE (true_label) FROM ({views.labels([iteration])})"
    if len(human):
        db.register("_human", human.rename_columns(["human_id", "human"]))
        rows = _corrected(rows, views.class_list(iteration.classes))
        reporter.note(f"{len(human) - len(foreign):,} pool images have a person's label in place of the teacher's.")
    views.create("pool", rows)

    if len(foreign):
        reporter.note(f"{len(foreign):,} pool images are left out: people gave them classes that the teacher lacks.")
    for reason, text in _SET_ASIDE.items():
        if left_out[reason]:
            reporter.note(text.format(left_out[reason]))
    if waiting := images.count - len(unselectable) - size:
        reporter.note(f"{waiting:,} pool images have no label in iteration {iteration.number}.")
    return Pool(labels=labels, unselectable=unselectable.to_numpy(), size=size, left_out=left_out, human=human)


def _corrected(rows: str, classes: str) -> str:
    """A corrected image reads as certain, and as if it had always been."""
    name = f"{classes}[human + 1]"
    certain = {"label": name, "label_id": "human", "conf": "1", "margin": "1", "entropy": "0"}
    certain |= {"top_ids": "[human]", "top_probs": "[1]", "prev_label": name, "prev_conf": "1", "flips": "0"}
    replaced = ", ".join(f"if(human IS NULL, {column}, {value}) AS {column}" for column, value in certain.items())
    return f"SELECT l.* REPLACE ({replaced}) FROM ({rows}) l LEFT JOIN _human ON id = human_id"
