"""A head that follows a person's labels as they come, and says which images to label next."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from nslabels.active import audit, coverage
from nslabels.active.coverage import Rows
from nslabels.active.features import Embedder
from nslabels.active.sample import Sample
from nslabels.errors import require
from nslabels.heads import linear
from nslabels.heads.ensemble import Labels, SampleLabels, rank_in_class
from nslabels.heads.graph import Matrix
from nslabels.heads.linear import Head
from nslabels.inspection.similar import nearest
from nslabels.progress import Reporter
from nslabels.sources.retire import matching_images
from nslabels.store import Store
from nslabels.store.features import FINAL, FeatureTable
from nslabels.store.images import GONE, Images
from nslabels.store.labels import class_index_map
from nslabels.store.lineage import stable_sample
from nslabels.store.tables import Ids

UNDECIDED = "selectable AND human_label IS NULL"
Guess = tuple[str, float]  # a class and its probability

_REJECTED = f"rejected AND split <> '{GONE}'"
_POOL = 5000  # images in the sample, or more if many are to be picked or there are many classes
_MAX_POOL = 12_000  # the similarities take 4 bytes for each pair
_MAX_LABELED = 3000  # in the sample
_MAX_REJECTED = 500
_MAX_OUTSIDE = 0.2  # of the labelled images: once more are missing from the sample, it is drawn again
_CHOOSE_AGAIN = 0.1  # the change in the number of labels after which the layers are weighed again
_MAX_SEARCHED = 100_000  # pool images, for those of a class


@dataclass(frozen=True)
class _Drawn:
    """This is a sample, and what it was drawn from."""

    ids: Ids  # in order
    sample: Sample
    raw: dict[str, Matrix]
    pool: int  # how many of its images were undecided
    store_size: int

    def rows(self, ids: Ids) -> Rows:
        """Return the rows of those of `ids` that it has, in the order given."""
        return np.searchsorted(self.ids, ids[np.isin(ids, self.ids)])


@dataclass(frozen=True, kw_only=True)
class _Learnt:
    """This is what the labels of two classes or more have taught."""

    classes: list[str]
    answer: SampleLabels
    layer: str
    head: Head  # as `train --frozen` makes one: unlike the answer, it serves images outside the sample
    chosen_with: int  # how many labels there were when the layer and the answer's setting were chosen


@dataclass(frozen=True)
class Fit:
    """This is what one set of labels says of the pool. It never changes, so any thread may use it."""

    table: FeatureTable
    pool: Ids  # the undecided images that may be offered
    _decided: Ids
    _drawn: _Drawn | None
    _learnt: _Learnt | None

    @property
    def considered(self) -> int:
        """How many of the pool's images `next` chooses from."""
        return int(np.isin(self._drawn.ids, self.pool, kind="table").sum()) if self._drawn else 0

    def next(self, count: int, skip: Collection[int] = ()) -> Ids:
        """Return the images that are most worth labelling, the best first.

        None is in `skip`, or is near-identical to another or to a decided image, so there may be fewer than `count`.
        """
        if not (drawn := self._drawn):
            return self.pool[:0]
        free = np.isin(drawn.ids, self.pool, kind="table") & ~np.isin(drawn.ids, list(skip))
        answer = self._learnt.answer if self._learnt else None
        return drawn.ids[drawn.sample.choose(count, drawn.rows(self._decided), free, answer)]

    def suggest(self, ids: Ids, top: int) -> list[list[Guess]]:
        """Return each image's likeliest classes. It has none if it lacks features, or until two classes have labels."""
        guesses: list[list[Guess]] = [[] for _ in ids]
        if learnt := self._learnt:
            known = np.flatnonzero(self.table.has(ids))
            probabilities = softmax(learnt.head.logits(self.table.take(ids[known], learnt.layer)), 1)
            for place, row in zip(known, probabilities, strict=True):
                guesses[place] = [(learnt.classes[each], float(row[each])) for each in np.argsort(-row)[:top]]
        return guesses

    def suggested_as(self, name: str, count: int, skip: Collection[int] = ()) -> Ids:
        """Return undecided images whose likeliest class is `name`, the surest first."""
        if not self._learnt or name not in self._learnt.classes:
            return self.pool[:0]
        ids, labels = self._ranked
        return ids[np.flatnonzero((labels == self._learnt.classes.index(name)) & ~np.isin(ids, list(skip)))[:count]]

    @cached_property
    def _ranked(self) -> tuple[Ids, Labels]:
        """The embedded pool's ids and suggested classes, the surest first."""
        assert self._learnt
        ids = np.sort(stable_sample(self.pool[self.table.has(self.pool)], _MAX_SEARCHED))
        labels = [ids[:0]]
        margins: list[Matrix] = [np.empty(0, np.float32)]
        for _, values in self.table.batches(self._learnt.layer, ids):
            logits = self._learnt.head.logits(values)
            labels.append(logits.argmax(1))
            margins.append(coverage.margins(logits))
        order = np.argsort(-np.concatenate(margins), stable=True)
        return ids[order], np.concatenate(labels)[order]


class Learner:
    """This is made once for a store, and refits quickly. One thread at a time may use it.

    It learns from a random sample of the pool, or of the part that meets `where`, and embeds only what it needs.
    `picks` is how many images will be asked for at once. If any are, the pool must not be empty.
    """

    def __init__(
        self,
        store: Store,
        reporter: Reporter,
        model: str | None = None,
        where: str | None = None,
        device: str | None = None,
        *,
        picks: int = 0,
    ) -> None:
        self._embedder = Embedder(store, reporter, model, device)
        self._where = where
        self._picks = picks
        self._matching: tuple[int, Ids] | None = None
        self._learnt: _Learnt | None = None
        self._images = images = Images(store)
        require(images.count, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        pool = self._pool(images)
        meeting = "" if where is None else f" that meets `{where}`"
        require(len(pool) or not picks, f"No pool image{meeting} is still to be labelled.")
        self._drawn = self._draw(images, pool)

    def fit(self, images: Images) -> Fit:
        """Learn from the labels in this version of the store. Those of val and test are not read."""
        self._images = images
        pool = self._pool(images)
        names, ids, labels = _labels(images, self._drawn.ids if self._drawn else pool[:0])
        table = self._embedder.features(np.concatenate([ids, images.with_labels("val")["id"].to_numpy()]))
        labels = labels[table.has(ids)]
        ids = ids[table.has(ids)]
        if self._is_stale(images, pool, ids, labels):
            self._drawn = self._draw(images, pool)
            table = self._embedder.features(ids)
        present, labels = np.unique(labels, return_inverse=True)
        self._learnt = self._learn(table, pool, ids, labels, [names[each] for each in present])
        return Fit(table, pool, np.concatenate([ids, images.ids(_REJECTED)]), self._drawn, self._learnt)

    def neighbours(self, image: int, count: int) -> Ids:
        """Return the images nearest to one, of all that have features, the nearest first."""
        ids = np.array([image])
        table = self._embedder.features(ids)
        require(table.has(ids)[0], "This image can't be read, so it has no neighbours.")
        return nearest(self._images, table.table, FINAL, table.take(ids, FINAL)[0], [image], count)[0]

    def audit(self, images: Images) -> pa.Table:
        """Return the rows of the relation `label_issues`, the likeliest mistake first."""
        return audit.label_issues(images, self._embedder.features(audit.given_labels(images)["id"].to_numpy()))

    def _learn(self, table: FeatureTable, pool: Ids, ids: Ids, labels: Labels, classes: list[str]) -> _Learnt | None:
        drawn = self._drawn
        if drawn is None or len(classes) < 2:
            return None
        kept = self._learnt
        if kept and (kept.classes != classes or abs(len(ids) / kept.chosen_with - 1) > _CHOOSE_AGAIN):
            kept = None
        inside = np.isin(ids, drawn.ids)
        rows = drawn.rows(ids)
        answer = drawn.sample.classify(rows, labels[inside], len(classes), kept.answer.setting if kept else None)

        free = np.flatnonzero(np.isin(drawn.ids, pool, kind="table"))
        layers = [kept.layer] if kept else table.head_layers or list(table.layers)
        raw = [np.vstack([table.take(ids[~inside], layer), drawn.raw[layer][np.r_[rows, free]]]) for layer in layers]
        index, head = linear.distil(raw, np.r_[labels[~inside], labels[inside]], answer.probabilities[free])
        chosen_with = kept.chosen_with if kept else len(ids)
        return _Learnt(classes=classes, answer=answer, layer=layers[index], head=head, chosen_with=chosen_with)

    def _pool(self, images: Images) -> Ids:
        """Return the images that may be offered."""
        pool = images.ids(UNDECIDED)
        if self._where is None:
            return pool
        if self._matching is None or self._matching[0] != images.count:
            self._matching = images.count, matching_images(images, (), self._where, "true")["id"].to_numpy()
        return pool[np.isin(pool, self._matching[1], kind="table")]

    def _draw(self, images: Images, pool: Ids) -> _Drawn | None:
        names, labeled, _ = _labels(images, pool[:0])
        pool = stable_sample(pool, min(max(_POOL, 20 * len(names), 4 * self._picks), _MAX_POOL))
        ids = np.sort(np.concatenate([pool, labeled, stable_sample(images.ids(_REJECTED), _MAX_REJECTED)]))
        if not len(ids):
            return None
        table = self._embedder.features(ids)
        ids = ids[table.has(ids)]
        require(len(ids), "None of the images can be read. See why with `nslabels sql 'FROM failures'`.")
        raw = {layer: table.take(ids, layer) for layer in table.layers}
        return _Drawn(ids, Sample(list(raw.values()), len(names)), raw, int(table.has(pool).sum()), images.count)

    def _is_stale(self, images: Images, pool: Ids, labeled: Ids, labels: Labels) -> bool:
        """Return whether the sample is half used up, or lacks new images, a class or many of the labels."""
        drawn = self._drawn
        if drawn is None or images.count != drawn.store_size:
            return True
        left = np.isin(drawn.ids, pool, kind="table").sum()
        inside = np.isin(labeled, drawn.ids)
        lacks_labels = (~inside).sum() > _MAX_OUTSIDE * len(labeled) or not np.isin(labels, labels[inside]).all()
        return bool(lacks_labels or left < min(drawn.pool, len(pool)) / 2)


def _labels(images: Images, also: Ids) -> tuple[list[str], Ids, Labels]:
    """Return the classes, and the ids and class indices of a bounded sample of the labelled images, even over classes.

    Those in `also` are kept besides. A new label changes the sample by one image at most.
    """
    rows = images.labeled()
    names = sorted(images.class_counts())
    ids = stable_sample(rows["id"].to_numpy(), len(rows))
    labels = class_index_map(rows["label"].to_pylist(), names)[np.searchsorted(rows["id"].to_numpy(), ids)]
    order = np.argsort(rank_in_class(labels), stable=True)
    order = order[(np.arange(len(order)) < _MAX_LABELED) | np.isin(ids[order], also)]
    return names, ids[order], labels[order]
