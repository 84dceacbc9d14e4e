"""Walking back from a model to everything that it learnt from."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.store import Store, tables
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.manifests import open_manifest
from nslabels.store.records import Iteration, Manifest, Model


def stored_model(store: Store, digest: str) -> Model | None:
    """The stored model with these weights, by whatever name or path they were reached."""
    return next((model for model in store.catalog.all(Model) if model.digest == digest), None)


def iterations(store: Store, model: Model) -> list[Iteration]:
    """The iterations whose labels a model trained on."""
    catalog = store.catalog
    return [catalog.get(Iteration, catalog.get(Manifest, number).iteration) for number in model.manifests]


def ancestry(store: Store, models: list[Model]) -> list[Model]:
    """`models`, their teachers and the models that they started from, and so on back."""
    found: dict[str, Model] = {}
    waiting = list(models)
    while waiting:
        model = waiting.pop()
        if model.name not in found:
            found[model.name] = model
            teachers = [stored_model(store, iteration.teacher_digest) for iteration in iterations(store, model)]
            waiting += filter(None, [*teachers, store.catalog.find(Model, model.parent or "")])
    return list(found.values())


def trained_on(images: Images, models: list[Model], ids: tables.Ids) -> NDArray[np.bool_]:
    """Which of `ids` have the content of an image that `models` or their ancestors trained on."""
    store, seen = images.store, np.zeros(images.count, bool)
    family = ancestry(store, models)
    for version in {model.images_version for model in family}:
        seen[Images(store, version).ids(TRAINABLE)] = True
    for number in {number for model in family for number in model.manifests}:
        for batch in open_manifest(store, store.catalog.get(Manifest, number)).to_batches(columns=["id"]):
            seen[batch["id"].to_numpy()] = True

    hashes = images.by_id.take(ids, ["hash"])["hash"].combine_chunks()
    trained = np.zeros(len(ids), bool)
    for batch in images.table.to_batches(columns=["id", "hash"], batch_size=tables.FRAGMENT_ROWS):
        used = batch["hash"].filter(seen[batch["id"].to_numpy()]).drop_null()
        trained |= pc.is_in(hashes, used).to_numpy(zero_copy_only=False)
    return trained
