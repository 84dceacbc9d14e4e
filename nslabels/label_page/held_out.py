"""The random sample of the pool that the page holds out as val, and the accuracy that is measured on it."""

from dataclasses import dataclass

import numpy as np

from nslabels.active.learner import Fit
from nslabels.errors import require
from nslabels.options.label_page import ENOUGH_VAL, VAL_FRACTION, LabelOptions
from nslabels.stats import wilson_interval
from nslabels.store import tables
from nslabels.store.images import Images
from nslabels.store.records import Grouping

_SEED = 8650  # any that no other draw from the pool uses
_MAX_RESERVED = 2000  # images at a time
_MAX_SCORED = 2000  # val images


@dataclass(frozen=True)
class Accuracy:
    """The share of val images whose suggestion is right, with the ends of its 95% interval."""

    value: float
    low: float
    high: float
    images: int


@dataclass(frozen=True, kw_only=True)
class Sample:
    """These undecided images are reserved for val. None is picked, offered in a grid or shown with a suggestion."""

    ids: list[int]  # in the order in which to offer them
    fraction: float  # of the queue that they are to make up
    why_none: str | None = None


def check_options(images: Images, options: LabelOptions) -> None:
    require(
        not (options.val_fraction and images.store.catalog.all(Grouping)),
        "This store holds out whole groups, so each random val image would take its group out of training. "
        "Leave out --val-fraction, and use `nslabels add --val-fraction` to hold out more.",
    )


def reserve(images: Images, pool: tables.Ids, options: LabelOptions) -> Sample:
    """Return the images of the undecided `pool` that are to be held out.

    Each id has a fixed random number, so the sample is the same in every session and is set aside before any decision.
    One that was drawn later would lack the easy images that were accepted in bulk, and the hard ones that were picked.
    """
    if images.store.catalog.all(Grouping):
        return Sample(
            ids=[], fraction=0, why_none="No image is held out here, since this store holds out whole groups."
        )
    if options.val_fraction == 0:
        return Sample(ids=[], fraction=0, why_none="No image is held out, since --val-fraction is 0.")
    if options.val_fraction is None and options.where is not None:
        return Sample(
            ids=[], fraction=0, why_none="No image is held out, since --where gives no fair sample of the pool."
        )
    fraction = options.val_fraction or VAL_FRACTION
    wanted = _MAX_RESERVED if options.val_fraction else max(ENOUGH_VAL - len(images.with_labels("val")), 0)
    numbers = np.random.default_rng(_SEED).random(images.count, np.float32)[pool]
    (drawn,) = np.nonzero(numbers < fraction)
    ids = pool[drawn[np.argsort(numbers[drawn], stable=True)[:wanted]]]
    return Sample(ids=ids.tolist(), fraction=fraction if len(ids) else 0)


def accuracy(images: Images, fit: Fit) -> Accuracy | None:
    """Score the suggestions on val, which the head has not learnt from. Without either, return None."""
    val = images.with_labels("val")
    val = val.take(np.random.default_rng(0).permutation(len(val))[:_MAX_SCORED])
    suggestions = fit.suggest(val["id"].to_numpy(), top=1)
    right = [top[0][0] == label for label, top in zip(val["true_label"].to_pylist(), suggestions, strict=True) if top]
    if not right:
        return None
    return Accuracy(sum(right) / len(right), *wilson_interval(sum(right), len(right)), len(right))
