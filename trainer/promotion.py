"""Scoring a new model on val, and deciding whether it becomes the next teacher."""

from dataclasses import replace

import torch

from nslabels.comparison import Comparison, compare
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.vision import models, scoring


def score(
    store: Store, model: Model, rival: str | None, device: torch.device, reporter: Reporter
) -> tuple[float | None, Comparison | None]:
    """The model's accuracy on val, and how it compares with `rival` on the images that neither has learnt from."""
    classifiers = [models.load(store, name) for name in (model.name, rival) if name]
    records = [record for classifier in classifiers if (record := models.record_of(store, classifier))]
    exam = scoring.split_exam(Images(store), "val", records)
    if not set(exam.truth) & set(classifiers[0].classes):
        return None, None
    marks = [scoring.recalled(exam, each) or scoring.sit(exam, each, device, reporter) for each in classifiers]
    usable = scoring.answered_by_all(marks)
    if not usable.any():
        return None, None
    ours, *theirs = (mark.right[usable] for mark in marks)
    return float(ours.mean()), compare(str(rival), theirs[0], model.name, ours) if theirs else None


def record(store: Store, model: Model, accuracy: float | None, *, promoted: bool) -> Model:
    return store.catalog.put(lambda: replace(model, val_accuracy=accuracy, promoted=promoted))


def rejection(pair: Comparison) -> str:
    return (
        f"{pair.model} is worse than {pair.baseline} on val, by {-100 * pair.difference:.1f} points, so it does not "
        f"become the next teacher. To use it all the same, pass --teacher {pair.model}."
    )
