"""Scoring a new model on val, and deciding whether it becomes the next teacher."""

from dataclasses import replace

import torch

from nslabels.progress import Reporter
from nslabels.stats import Comparison
from nslabels.store import Store
from nslabels.store.records import Model
from nslabels.vision import scoring


def score(
    store: Store, model: Model, rival: str | None, device: torch.device, reporter: Reporter
) -> tuple[float | None, Comparison | None]:
    """The model's accuracy on val, and how it compares with `rival` on the images that neither has learnt from."""
    sitting = scoring.sit(store, [model.name, *filter(None, [rival])], "val", device, "auto", reporter)
    return (sitting.scores[0].accuracy, sitting.compare(0, 1) if rival else None) if sitting else (None, None)


def record(store: Store, model: Model, accuracy: float | None, *, promoted: bool) -> Model:
    return store.catalog.put(lambda: replace(model, val_accuracy=accuracy, promoted=promoted))


def rejection(pair: Comparison) -> str:
    return (
        f"{pair.model} is worse than {pair.baseline} on val, by {-100 * pair.difference:.1f} points, so it does not "
        f"become the next teacher. To use it all the same, pass --teacher {pair.model}."
    )
