"""Labelling the pool from class names alone, by a zero-shot head on an open_clip model's cached features."""

from collections.abc import Mapping

from nslabels.errors import listing, require
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.features import FINAL
from nslabels.vision.backbone import load_backbone
from nslabels.vision.label_sources import LinearHead, Teacher
from nslabels.vision.labelling import Labelled, Labeller
from nslabels.vision.text import names_have_meaning, zero_shot_head

Prompts = Mapping[str, str | None]  # each class, in order, with its description if it has one

_SAMPLE = 2000  # images whose features set the head's temperature


def check_class_names(store: Store, model: str, prompts: Prompts, reporter: Reporter) -> None:
    """Refuse names that mean nothing, or a model that can't read them, before any image is embedded."""
    require(len(prompts) > 1, "Name at least two classes in --classes.")
    require(
        names_have_meaning([description or name for name, description in prompts.items()]),
        f"The names {listing(prompts)} do not say what the images show, so their labels would be noise. "
        "Give --classes a file with `name: description` on each line, or label a few images of each class.",
    )
    zero_shot_head(store, model, prompts, reporter=reporter)  # which caches the texts' embeddings


def label_by_names(labeller: Labeller, model: str, prompts: Prompts, *, distances: bool = False) -> Labelled:
    """Write the zero-shot labels of the open_clip `model` as an iteration."""
    store = labeller.store
    backbone = load_backbone(store, model, labeller.device)
    table = labeller.features(backbone)
    sample = table.take(table.ids[:: table.count // _SAMPLE + 1], FINAL)
    weight, bias = labeller.ranks.run_on_rank0(lambda: zero_shot_head(store, model, prompts, sample))
    classifier = backbone.with_head(FINAL, weight, bias, list(prompts))
    probabilities = LinearHead.of(classifier).on(table)
    return labeller.with_function(
        Teacher.of(classifier), probabilities, [table], distances=table if distances else None
    )
