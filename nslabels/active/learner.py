"""A head that follows a person's labels as they come, and says which images to label next."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from nslabels.active import audit
from nslabels.active.coverage import Mask, Rows
from nslabels.active.features import Embedder
from nslabels.active.sample import Sample
from nslabels.errors import require
from nslabels.heads import linear
from nslabels.heads.ensemble import Labels
from nslabels.heads.fit import labeled_sample
from nslabels.heads.graph import Matrix, unit
from nslabels.heads.linear import Head
from nslabels.progress import Reporter
from nslabels.sources.retire import matching_images
from nslabels.store import Store
from nslabels.store.features import FINAL, FeatureTable
from nslabels.store.images import GONE, Images
from nslabels.store.lineage import stable_sample
from nslabels.store.tables import Ids

UNDECIDED = "selectable AND human_label IS NULL"
Guess = tuple[str, float]  # a class and its probability

_POOL = 5000  # images in the sample, or more if many are to be picked or there are many classes
_MAX_POOL = 12_000  # the similarities take 4 bytes for each pair
_MAX_LABELED = 3000  # in the sample
_MAX_REJECTED = 500
_MAX_OUTSIDE = 0.2  # of the labelled images: once more are missing from the sample, it is drawn again
_MAX_SEARCHED = 100_000  # pool images, for those of a class or near an image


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
        self._images = images = Images(store)
        require(images.count, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        self._matching: tuple[int, Ids] | None = None
        pool = self._pool(images)
        meeting = "" if where is None else f" and meets `{where}`"
        require(
            len(pool) or not picks, f"No pool image is still to be labelled{meeting}. Add some with `nslabels add`."
        )
        classes = sorted(images.class_counts())
        self._drawn = self._draw(images, pool, labeled_sample(images, classes)[0], len(classes))

    def fit(self, images: Images) -> "Fit":
        """Learn from the labels in this version of the store."""
        self._images = images
        classes = sorted(images.class_counts())
        pool = self._pool(images)
        ids, labels = (each[:_MAX_LABELED] for each in labeled_sample(images, classes))
        table = self._embedder.features(np.concatenate([ids, images.with_labels("val")["id"].to_numpy()]))
        labels = labels[table.has(ids)]
        ids = ids[table.has(ids)]
        if self._is_stale(images, pool, ids, labels):
            self._drawn = self._draw(images, pool, ids, len(classes))
            table = self._embedder.features(ids)
        present, labels = np.unique(labels, return_inverse=True)
        return Fit(table, self._drawn, pool, images.ids("rejected"), ids, labels, [classes[each] for each in present])

    def neighbours(self, image: int, count: int) -> Ids:
        """Return the images nearest to one, of all that have features, the nearest first."""
        table = self._embedder.features(np.array([image]))
        require(table.has(np.array([image]))[0], "This image can't be read, so it has no neighbours.")
        vector = unit(table.take(np.array([image]), FINAL))[0]
        ids = np.setdiff1d(table.ids, [image, *self._images.ids(f"split = '{GONE}'")], assume_unique=True)
        ids = np.sort(stable_sample(ids, _MAX_SEARCHED))
        cosines = np.concatenate([vector[:0], *(unit(values) @ vector for _, values in table.batches(FINAL, ids))])
        return ids[np.argsort(-cosines, stable=True)[:count]]

    def audit(self, images: Images) -> pa.Table:
        """Return the rows of the relation `label_issues`, the likeliest mistake first."""
        return audit.label_issues(images, self._embedder.features(audit.given_labels(images)["id"].to_numpy()))

    def _pool(self, images: Images) -> Ids:
        """Return the images that may be offered."""
        pool = images.ids(UNDECIDED)
        if self._where is None:
            return pool
        if self._matching is None or self._matching[0] != images.count:
            self._matching = images.count, matching_images(images, (), self._where, "true")["id"].to_numpy()
        return pool[np.isin(pool, self._matching[1], kind="table")]

    def _draw(self, images: Images, pool: Ids, labeled: Ids, classes: int) -> _Drawn | None:
        pool = stable_sample(pool, min(max(_POOL, 20 * classes, 4 * self._picks), _MAX_POOL))
        rejected = stable_sample(images.ids(f"rejected AND split <> '{GONE}'"), _MAX_REJECTED)
        ids = np.sort(np.concatenate([pool, labeled[:_MAX_LABELED], rejected]))
        if not len(ids):
            return None
        table = self._embedder.features(ids)
        ids = ids[table.has(ids)]
        require(len(ids), "None of the images can be read. See why with `nslabels sql 'FROM failures'`.")
        raw = {layer: table.take(ids, layer) for layer in table.layers}
        return _Drawn(ids, Sample(list(raw.values()), classes), raw, int(table.has(pool).sum()), images.count)

    def _is_stale(self, images: Images, pool: Ids, labeled: Ids, labels: Labels) -> bool:
        """Return whether the sample is half used up, or lacks new images, a class or many of the labels."""
        drawn = self._drawn
        if drawn is None or images.count != drawn.store_size:
            return True
        left = np.isin(drawn.ids, pool, kind="table").sum()
        inside = np.isin(labeled, drawn.ids)
        lacks_labels = (~inside).sum() > _MAX_OUTSIDE * len(labeled) or not np.isin(labels, labels[inside]).all()
        return bool(lacks_labels or left < min(drawn.pool, len(pool)) / 2)


class Fit:
    """This is what one set of labels says of the pool. It never changes, so any thread may use it."""

    def __init__(
        self,
        table: FeatureTable,
        drawn: _Drawn | None,
        pool: Ids,
        rejected: Ids,
        labeled: Ids,
        labels: Labels,
        classes: list[str],
    ) -> None:
        self.classes = classes
        self.backbone = table.backbone
        self.pool = pool
        self._table = table
        self._drawn = drawn
        self._labeled = labeled
        self._labels = labels
        self._rejected = rejected
        self._probabilities = None
        if drawn and len(classes) > 1:
            inside = np.isin(labeled, drawn.ids)
            self._probabilities = drawn.sample.classify(drawn.rows(labeled), labels[inside], len(classes))

    @cached_property
    def _free(self) -> Mask:
        return np.isin(self._drawn.ids if self._drawn else [], self.pool, kind="table")

    @property
    def considered(self) -> int:
        """How many of the pool's images `next` chooses from."""
        return int(self._free.sum()) if self._drawn else 0

    def next(self, count: int, skip: Collection[int] = ()) -> Ids:
        """Return the images that are most worth labelling, the best first.

        None is in `skip`, or is near-identical to another or to a decided image, so there may be fewer than `count`.
        """
        if not (drawn := self._drawn):
            return self.pool
        decided = drawn.rows(np.concatenate([self._labeled, self._rejected]))
        free = self._free & ~np.isin(drawn.ids, list(skip))
        return drawn.ids[drawn.sample.choose(count, decided, free, self._probabilities)]

    def random(self, count: int, skip: Collection[int] = ()) -> Ids:
        """Return undecided images at random, from the whole pool: the sample has lost its hardest ones to `next`."""
        drawn = np.random.default_rng().choice(self.pool, min(count + len(skip), len(self.pool)), replace=False)
        return drawn[~np.isin(drawn, list(skip))][:count]

    def suggest(self, ids: Ids, top: int) -> list[list[Guess]]:
        """Return each image's likeliest classes. It has none if it lacks features, or until two classes have labels."""
        guesses: list[list[Guess]] = [[] for _ in ids]
        if self._head:
            layer, head = self._head
            known = np.flatnonzero(self._table.has(ids))
            for place, row in zip(known, softmax(head.logits(self._table.take(ids[known], layer)), 1), strict=True):
                guesses[place] = [(self.classes[each], float(row[each])) for each in np.argsort(-row)[:top]]
        return guesses

    def suggested_as(self, name: str, count: int, skip: Collection[int] = ()) -> Ids:
        """Return undecided images whose likeliest class is `name`, the surest first."""
        if name not in self.classes:
            return self.pool[:0]
        ids, labels = self._ranked
        ids = ids[labels == self.classes.index(name)]
        return ids[~np.isin(ids, list(skip))][:count]

    @cached_property
    def _ranked(self) -> tuple[Ids, Labels]:
        """The embedded pool's ids and suggested classes, the surest first."""
        ids = np.sort(stable_sample(self.pool[self._table.has(self.pool)], _MAX_SEARCHED))
        if not self._head or not len(ids):
            return ids[:0], ids[:0]
        layer, head = self._head
        labels = []
        margins = []
        for _, values in self._table.batches(layer, ids):
            logits = head.logits(values)
            labels.append(logits.argmax(1))
            margins.append(np.ptp(np.partition(logits, -2, axis=1)[:, -2:], axis=1))
        order = np.argsort(-np.concatenate(margins), stable=True)
        return ids[order], np.concatenate(labels)[order]

    @cached_property
    def _head(self) -> tuple[str, Head] | None:
        """A linear head and its layer, as `train --frozen` makes one. It serves images outside the sample too."""
        if self._drawn is None or self._probabilities is None:
            return None
        layers = self._table.head_layers or list(self._table.layers)
        raw = [np.vstack([self._table.take(self._labeled, each), self._drawn.raw[each][self._free]]) for each in layers]
        index, head = linear.distil(raw, self._labels, self._probabilities[self._free])
        return layers[index], head
