"""A stored model's files: taking a name, writing them under it, and getting them back unchanged."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.store import Store, model_card, tables
from nslabels.store.records import Claim, Model, Root

FILES = ["config.json", "model.safetensors"]
_WHITE_LEVELS = "white_levels"  # a key of our own in config.json


def is_free(store: Store, name: str, job: str) -> bool:
    """Whether `job` may use the name. It may have claimed it before, and been stopped."""
    claim = store.catalog.find(Claim, name)
    if store.catalog.find(Model, name):
        return False
    return claim.job == job if claim and claim.job else not fs.is_folder(store.model_folder(name))


def require_free(store: Store, name: str, job: str) -> None:
    """Refuse a name that another model or another job has."""
    claim = store.catalog.find(Claim, name)
    if (claim and claim.job == job) or is_free(store, name, job):
        return
    require(
        not store.catalog.find(Model, name),
        f"The store already has a model {name}, which is never overwritten. Choose another --name.",
    )
    raise NslabelsError(
        f"An unfinished training or a stray folder has the name {name}. Choose another --name, or see `gc`."
    )


def save(store: Store, record: Model, files: dict[str, bytes], name: str | None, role: str) -> Model:
    """Store a model as `name` or, if that is None or has been taken meanwhile, under a numbered name.

    Its claim stands until `release`, so that the same job can tell that it was stopped after saving.
    """
    catalog, token = store.catalog, uuid.uuid4().hex
    if whites := white_levels(store, None):
        config = json.loads(files["config.json"]) | {_WHITE_LEVELS: whites}
        files = files | {"config.json": json.dumps(config, indent=2).encode()}
    store.upgrade()
    claim = catalog.put(
        lambda: Claim(
            name=next(free for free in _names(name, role) if is_free(store, free, record.job)),
            job=record.job,
            token=token,
        )
    )
    for file, data in files.items():
        fs.write(f"{store.model_folder(claim.name)}/{file}", data)
    digests = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}

    def if_still_ours() -> Model:
        if catalog.get(Claim, claim.name).token != token:
            raise tables.Conflict(f"Another command took the name {claim.name} meanwhile. Run this one again.")
        return replace(record, name=claim.name, files=digests)

    saved = catalog.put(if_still_ours)
    model_card.write(store, saved)
    return saved


def white_levels(store: Store, model: str | None) -> dict[str, float]:
    """Return the value that is white in each kind of image deeper than 8 bits, for images outside the store.

    They are scaled as those were that the model trained on: by the store's levels, or those in the model's folder.
    """
    whites: dict[str, float] = {}
    for root in store.catalog.all(Root):
        whites |= {kind: max(white, whites.get(kind, 0)) for kind, white in root.whites.items()}
    if model is None or store.catalog.find(Model, model):
        return whites
    config = f"{fs.resolve(model.removeprefix('local-dir:'))}/config.json"
    if fs.is_file(config):
        with suppress(ValueError):  # loading the model gives the error
            whites |= json.loads(fs.read(config)).get(_WHITE_LEVELS, {})
    return whites


def saved_by_job(store: Store, job: str) -> Model | None:
    """Return the model that `job` saved, if it was stopped before it had ended."""
    claimed = (store.catalog.find(Model, claim.name) for claim in store.catalog.all(Claim) if claim.job == job)
    return next(filter(None, claimed), None)


def release_name(store: Store, name: str) -> None:
    """End a job's claim on a model's name, so that the same command would next train a new model."""
    if (claim := store.catalog.find(Claim, name)) and claim.job:
        store.catalog.put(lambda: Claim(name=name, job="", token=""))


def make_default(store: Store, model: Model) -> Model:
    """Make a model the one that commands use by default, which is the newest that is promoted."""
    catalog = store.catalog
    stored = catalog.all(Model)
    for later in stored[[each.name for each in stored].index(model.name) + 1 :]:
        if later.promoted:
            catalog.put(partial(replace, later, promoted=False))
    if not catalog.get(Model, model.name).promoted:
        catalog.put(lambda: replace(catalog.get(Model, model.name), promoted=True))
    return catalog.get(Model, model.name)


def _names(name: str | None, role: str) -> Iterator[str]:
    yield from filter(None, [name])
    yield from (f"{name or role}-{number}" for number in count(1))


def damaged(folder: str, record: Model) -> list[str]:
    """The model's files that are missing from `folder`, or differ."""

    def digest(path: str) -> str | None:
        return fs.digest(path, hashlib.sha256) if fs.is_file(path) else None

    return [name for name, wanted in record.files.items() if digest(f"{folder}/{name}") != wanted]


def fetch(store: Store, record: Model) -> Path:
    """A folder on this machine that has the model's files, checked."""
    folder = store.model_folder(record.name)
    for _ in range(2):  # it may be only the cached copy that is damaged
        with suppress(FileNotFoundError):
            copy = fs.local_copy(folder, list(record.files), json.dumps(record.files))
            if not damaged(str(copy), record):
                return copy
            if fs.is_remote(folder):
                shutil.rmtree(copy)
    raise NslabelsError(
        f"The files of model {record.name} in {folder} are missing or have changed. Restore them, or train it again."
    )


def fetch_folder(folder: str) -> Path:
    """The same for a model on S3 that is not in the catalogue."""
    fs.require_bucket(folder)
    found = [item for item in fs.items(folder) if item.name in FILES]
    require(len(found) == len(FILES), f"{folder} is not a model: it needs {' and '.join(FILES)}.")
    return fs.local_copy(folder, FILES, json.dumps([folder, found]))
