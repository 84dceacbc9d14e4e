"""Walking back from a model to everything that it learnt from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.manifests import open_manifest
from nslabels.store.records import Iteration, Manifest, Model
from nslabels.store.tables import Ids


def stored_model(store: Store, digest: str) -> Model | None:
    """The stored model with these weights, by whatever name or path they were reached."""
    return next((model for model in store.catalog.all(Model) if model.digest == digest), None)


def trained_here(store: Store) -> set[str]:
    """Return the names of the models that have learnt this store's labels: stored ones, and students in training."""
    in_training = {iteration.teacher for iteration in store.catalog.all(Iteration) if iteration.snapshot}
    return in_training | {model.name for model in store.catalog.all(Model)}


def iterations(store: Store, model: Model) -> list[Iteration]:
    """The iterations whose labels a model trained on."""
    catalog = store.catalog
    return [catalog.get(Iteration, catalog.get(Manifest, number).iteration) for number in model.manifests]


def behind_snapshots(store: Store, iteration: Iteration) -> Iteration:
    """`iteration` or, if a student in training wrote it, the one that this student began with."""
    while iteration.snapshot:
        iteration = store.catalog.get(Iteration, store.catalog.get(Manifest, iteration.snapshot).iteration)
    return iteration


def teacher_of(store: Store, iteration: Iteration) -> Model | None:
    return stored_model(store, behind_snapshots(store, iteration).teacher_digest)


def teaching(store: Store, model: Model | None) -> list[Iteration]:
    """The iteration of a model's teacher, that of its teacher, and so on. Fine-tuning keeps a model's teachers."""
    chain: list[Iteration] = []
    while model:
        if not model.manifests:
            model = store.catalog.find(Model, model.parent or "")
        elif (iteration := behind_snapshots(store, iterations(store, model)[0])) in chain:
            break
        else:
            chain.append(iteration)
            model = stored_model(store, iteration.teacher_digest)
    return chain


def parents(store: Store, model: Model | None) -> list[Model]:
    """A model, the one whose weights it started from, and so on back."""
    return [model, *parents(store, store.catalog.find(Model, model.parent or ""))] if model else []


def first_iteration(store: Store, iteration: Iteration) -> Iteration:
    """Where the line of teachers behind `iteration` begins."""
    return [behind_snapshots(store, iteration), *teaching(store, teacher_of(store, iteration))][-1]


def first_teacher(store: Store, model: Model) -> Model:
    """Return the oldest stored model in the line of teachers and starting weights that led to `model`."""
    teachers = [stored_model(store, iteration.teacher_digest) for iteration in teaching(store, model)]
    return parents(store, next(filter(None, reversed(teachers)), model))[-1]


def stable_sample(ids: Ids, size: int) -> Ids:
    """Return up to `size` of `ids` at random. As images come and go, the rest of the sample stays the same.

    A head's record names its sample only by this rule, so the rule is part of the store's format.
    """
    keys = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # the mixing steps of SplitMix64
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    lowest = np.argpartition(keys, size)[:size] if size < len(ids) else np.arange(len(ids))
    return ids[lowest[np.argsort(keys[lowest])]]


def head_pool(images: Images, size: int) -> Ids:
    """Return the random sample of the pool that a head on frozen features learns from."""
    return stable_sample(images.ids("selectable AND human_label IS NULL"), size)


def ancestry(store: Store, models: list[Model]) -> list[Model]:
    """`models`, their teachers and the models that they started from, and so on back."""
    found: dict[str, Model] = {}
    waiting = list(models)
    while waiting:
        model = waiting.pop()
        if model.name not in found:
            found[model.name] = model
            teachers = [teacher_of(store, iteration) for iteration in _from_others(store, model)]
            waiting += filter(None, [*teachers, store.catalog.find(Model, model.parent or "")])
    return list(found.values())


def _from_others(store: Store, model: Model) -> list[Iteration]:
    """A model's iterations, leaving out those that it wrote itself."""
    return [iteration for iteration in iterations(store, model) if iteration.snapshot not in model.manifests]


class Learnt(NamedTuple):
    labeled: NDArray[np.bool_]  # by id
    selected: NDArray[np.bool_]
    versions: set[int]  # of `images`, that the manifests were made from


def learnt_from(images: Images, models: list[Model]) -> Learnt:
    """The images that `models` or their ancestors trained on."""
    store, (labeled, selected) = images.store, np.zeros((2, images.count), bool)
    family = ancestry(store, models)
    for version in {model.images_version for model in family}:
        labeled[Images(store, version).labeled()["id"].to_numpy()] = True
    numbers = {number for model in family for number in model.manifests}
    for borrowed in (iteration for model in family for iteration in _from_others(store, model) if iteration.snapshot):
        # A student that was never stored wrote it, having learnt from manifests of the iterations in between.
        between = range(behind_snapshots(store, borrowed).number, borrowed.number)
        numbers |= {m.number for m in store.catalog.all(Manifest) if m.iteration in between and m.has_ids}
    manifests = [store.catalog.get(Manifest, number) for number in numbers]
    for manifest in manifests:
        for batch in open_manifest(store, manifest).to_batches(columns=["id"]):
            selected[batch["id"].to_numpy()] = True
    versions = {manifest.images_version for manifest in manifests}
    for head in family:
        if size := head.recipe.get("pool_sample"):
            selected[head_pool(Images(store, head.images_version), size)] = True
            versions.add(head.images_version)
    return Learnt(labeled, selected, versions)
