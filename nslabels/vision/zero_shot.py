"""Labelling the pool from class names alone, by a head on an open_clip model's cached features."""

from nslabels.errors import listing, require
from nslabels.progress import Reporter
from nslabels.store import Store, model_files
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.vision.backbone import load_backbone
from nslabels.vision.frozen import HeadJob, Prompts, train_head
from nslabels.vision.labelling import Labelled, Labeller
from nslabels.vision.text import names_have_meaning, zero_shot_head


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
    """Store a head that starts from the open_clip `model`'s zero-shot labels, and write its labels as an iteration."""
    store = labeller.store
    job = HeadJob(backbones=[load_backbone(store, model, labeller.device)], prompts=prompts)
    key = labeller.ranks.run_on_rank0(lambda: job.key(Images(store)))
    head = next((each for each in store.catalog.all(Model) if each.job == key), None)
    head = head or train_head(labeller, job, "teacher")
    labeller.ranks.run_on_rank0(lambda: model_files.release_name(store, model_files.make_default(store, head).name))
    return labeller.with_stored_head(head, own_features=distances)
