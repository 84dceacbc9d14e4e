"""What a selection chooses from: one iteration's labels, the images to leave out, and people's corrections."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import counted, require
from nslabels.options.selection import Prior
from nslabels.progress import Reporter
from nslabels.relations.views import Views
from nslabels.selection.priors import Priors, estimate_priors, labeled_priors
from nslabels.store import tables
from nslabels.store.connection import Relation, register
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration
from nslabels.store.targets import human_labels

_EXCLUSION_NOTICES = {
    "group": "left out for being in a held-out group.",
    "near-copy": "left out as near-copies of val or test images.",
    "rejected": "left out because a person rejected them.",
    "retired": "left out as copies of retired ones.",
}


@dataclass(frozen=True, kw_only=True)
class Pool:
    """One iteration, ready to select from."""

    images: Images
    iteration: Iteration
    classes: list[str]
    labels: tables.ById
    relation: Relation  # the teacher's own labels, of val images too, with the columns of `labels` but `true_label`
    unselectable: Relation  # `id`
    unselectable_ids: tables.Ids
    size: int  # the iteration's images that may be selected
    excluded: Counter[str]  # pool images, by the reason
    human: pa.Table  # id, label_id

    @cached_property
    def predicted_priors(self) -> Priors:
        """The classes' shares of the images that may be selected, by their labels."""
        human_ids = self.human["id"].to_numpy()
        replaced = tables.distinct(np.concatenate([self.unselectable_ids, human_ids]))
        selectable = (self.labels.positions(human_ids) >= 0) & ~np.isin(human_ids, self.unselectable_ids)

        def count(rows: pa.Table | pa.RecordBatch) -> tables.Ids:
            return np.bincount(rows["label_id"].drop_null().to_numpy(), minlength=len(self.classes))

        # Counting every row and then taking back the few exceptions is far faster than a join.
        counts = count(self.human.filter(selectable)) - count(self.labels.take(replaced, ["label_id"]))
        for batch in self.labels.table.to_batches(["label_id"]):
            counts += count(batch)
        return counts / self.size

    @cached_property
    def estimated_priors(self) -> Priors:
        return estimate_priors(self.images, self.iteration, self.labels, self.predicted_priors, self.unselectable_ids)

    def target_priors(self, align: Prior | None) -> Priors:
        """Return the shares that the classes should have."""
        if align == "equal":
            return np.full(len(self.classes), 1 / len(self.classes))
        if align == "labeled":
            require(self.images.class_counts(), "--align labeled needs labelled images. Use --align equal or auto.")
            return labeled_priors(self.images, self.classes)
        return self.estimated_priors


def define_pool(
    views: Views, iteration: Iteration, out_of_distribution: pa.ChunkedArray | None, reporter: Reporter
) -> Pool:
    """Define an iteration's pool, in which the ids `out_of_distribution` are unselectable too."""
    images = views.images
    classes = views.store.classes(iteration.classes)
    labels = tables.ById(open_labels(views.store, iteration))
    others = images.unselectable
    reasons = pc.value_counts(others.filter(pc.equal(others["split"], "unlabeled"))["excluded"]).to_pylist()
    excluded = Counter({reason["values"]: reason["counts"] for reason in reasons})

    human = human_labels(images, classes)
    unknown_class = human.filter(pc.less(human["label_id"], 0))["id"]
    chunks = [*others["id"].chunks, *unknown_class.chunks]
    if out_of_distribution is not None:
        # A person's label outweighs a distance.
        chunks += out_of_distribution.filter(pc.invert(pc.is_in(out_of_distribution, human["id"]))).chunks
    unselectable = pa.chunked_array(chunks, pa.int64()).unique()
    size = iteration.images - int((labels.positions(unselectable.to_numpy()) >= 0).sum())
    leaks = f" ({excluded['leak']:,} are copies of labelled, val or test images)" if excluded["leak"] else ""
    require(
        size,
        f"Iteration {iteration.number} has no pool image to select{leaks}. "
        "Add unlabelled images with `nslabels add FOLDER`, then run `nslabels infer`.",
    )

    if corrected := len(human) - len(unknown_class):
        reporter.note(f"{counted(corrected, 'pool image', 'have')} a person's label in place of the teacher's.")
    if len(unknown_class):
        reporter.note(
            f"{counted(len(unknown_class), 'pool image', 'are')} left out: people gave them classes "
            "that the teacher lacks."
        )
    for reason, text in _EXCLUSION_NOTICES.items():
        if excluded[reason]:
            reporter.note(f"{counted(excluded[reason], 'pool image', 'are')} {text}")
    if unlabelled := images.count - len(unselectable) - size:
        reporter.note(f"{counted(unlabelled, 'pool image', 'have')} no label in iteration {iteration.number}.")
    return Pool(
        images=images,
        iteration=iteration,
        classes=classes,
        labels=labels,
        relation=define_teacher_labels(views, [iteration]),
        unselectable=register(views.db, "unselectable", pa.table({"id": unselectable})),
        unselectable_ids=unselectable.to_numpy(),
        size=size,
        excluded=excluded,
        human=human,
    )


def define_teacher_labels(views: Views, iterations: list[Iteration]) -> Relation:
    """Define the relation whose columns a predicate may read."""
    return views.create("pool", f"SELECT * EXCLUDE (true_label) FROM ({views.labels(iterations)})")
