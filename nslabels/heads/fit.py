"""Fitting a head for a store: reading a bounded sample of its cached features, labelling it, and distilling that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from nslabels.errors import listing, require
from nslabels.heads import ensemble, linear
from nslabels.heads.ensemble import Labels
from nslabels.heads.linear import Head
from nslabels.selection.distance import Distances
from nslabels.store import lineage
from nslabels.store.features import FINAL, FeatureTable, Matrix
from nslabels.store.images import Images
from nslabels.store.labels import class_index_map
from nslabels.store.tables import Ids

_POOL_SAMPLE = 5000  # images, or 20 a class if that is more
_MAX_POOL_SAMPLE = 20_000
_MAX_IN_GRAPH = 4000  # labelled images: the graph costs the square of its size
_MAX_LABELED = 50_000
_MIN_POOL = 10  # images: fewer say nothing of the pool
_NAME_SHARPENING = 1.5  # smoothing flattens the zero-shot logits


@dataclass(frozen=True)
class ZeroShot:
    """A head made from the class names. It reads the `final` layer of an image-text model's features."""

    features: FeatureTable
    head: Head


@dataclass(frozen=True, kw_only=True)
class FittedHead:
    """A linear head on one layer of one backbone's features."""

    features: FeatureTable
    layer: str
    head: Head
    labeled: int  # how many images it learnt from
    pool: int
    accuracy: float | None  # of the ensemble that it follows, cross-validated on the labelled images
    smoothed: bool  # whether smoothing over the pool was found to help


class PoolLabels(NamedTuple):
    """Pseudo-labels for the pool images that a head learns from."""

    probabilities: Matrix
    accuracy: float | None = None
    smoothed: bool = False
    weights: Matrix | None = None  # of the images, if they differ


def labeled_sample(images: Images, classes: list[str]) -> tuple[Ids, Labels]:
    """Return the ids and class indices of the labelled images, ordered so that any first part is even over classes."""
    rows = images.labeled()
    labels = class_index_map(rows["label"].to_pylist(), classes)
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    order = shuffled[np.argsort(ensemble.rank_in_class(labels[shuffled]), stable=True)][:_MAX_LABELED]
    return rows["id"].to_numpy()[order], labels[order]


def pool_sample(images: Images, classes: int) -> Ids:
    """Return the ids of a random sample of the pool that nobody has labelled. It is the same for the same pool."""
    return lineage.head_pool(images, min(max(_POOL_SAMPLE, 20 * classes), _MAX_POOL_SAMPLE))


def fit_head(
    images: Images,
    tables: Sequence[FeatureTable],
    classes: list[str],
    pool: Ids,
    *,
    zero_shot: ZeroShot | None = None,
    pseudo_labels: Callable[[Ids], PoolLabels] | None = None,
    head_layers: Sequence[tuple[FeatureTable, str]] = (),
) -> FittedHead:
    """Fit a head to the labelled images, the class names and the `pool` images, as far as each of them is given.

    Every layer of `tables` helps to label those images, unless `pseudo_labels` gives their probabilities. The head goes
    on the best of `head_layers`, by default any layer that can carry one.
    """
    ids, labels = labeled_sample(images, classes)
    for table in tables:  # an image that could not be read has no features
        present = table.has(ids)
        ids = ids[present]
        labels = labels[present]
        pool = pool[table.has(pool)]
    missing_classes = [classes[index] for index in np.flatnonzero(np.bincount(labels, minlength=len(classes)) == 0)]
    require(
        zero_shot or pseudo_labels or not missing_classes,
        f"No readable image is labelled {listing(missing_classes)}. Label some.",
    )
    if not missing_classes and len(pool) and not pseudo_labels:
        pool = pool[~Distances(images, tables[0]).foreign(pool)]
    pool = pool if len(pool) >= _MIN_POOL or missing_classes else pool[:0]

    layers = [(table, layer) for table in tables for layer in table.layers]
    head_layers = head_layers or [(table, layer) for table, layer in layers if layer in table.head_layers]
    require(head_layers, f"No layer of {tables[0].backbone} can carry a linear head. Name another --model.")
    raw = {(table, layer): table.take(np.concatenate([ids, pool]), layer) for table, layer in layers}

    if pseudo_labels:
        answer = pseudo_labels(pool) if len(pool) else PoolLabels(np.empty((0, len(classes)), np.float32))
    else:
        answer = _label_pool(raw, labels, len(classes), zero_shot)

    index, head = linear.distil([raw[each] for each in head_layers], labels, answer.probabilities, answer.weights)
    return FittedHead(
        features=head_layers[index][0],
        layer=head_layers[index][1],
        head=head,
        labeled=len(ids),
        pool=len(pool),
        accuracy=answer.accuracy,
        smoothed=answer.smoothed and len(pool) > 0,
    )


def _label_pool(
    raw: dict[tuple[FeatureTable, str], Matrix], labels: Labels, classes: int, zero_shot: ZeroShot | None
) -> PoolLabels:
    """Label the rows of `raw` that follow the labelled ones."""
    rows = np.r_[: min(len(labels), _MAX_IN_GRAPH), len(labels) : len(next(iter(raw.values())))]
    known = labels[:_MAX_IN_GRAPH]
    layers = dict(zip(raw, ensemble.make_layers([features[rows] for features in raw.values()], classes), strict=True))
    names = None
    if zero_shot:
        own = zero_shot.features, FINAL
        names = ensemble.refine_names(layers[own], zero_shot.head.logits(raw[own][rows]))
        if len(np.unique(labels)) < classes:  # regression would take a class with no label for one that never occurs
            return PoolLabels(softmax(_NAME_SHARPENING * names[len(known) :], 1), smoothed=True)
    answer = ensemble.label_sample(list(layers.values()), known, classes, names)
    tested = np.isfinite(answer.held_out[:, 0])
    accuracy = float((answer.held_out.argmax(1) == known)[tested].mean()) if tested.any() else None
    return PoolLabels(answer.probabilities[len(known) :], accuracy, answer.uses_pool)
