"""Naming a trained model, and writing it to the store in timm's format."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import timm
from timm.models import save_for_hf

from nslabels.errors import require
from nslabels.store import Store
from nslabels.store.records import Model
from nslabels.vision.models import Classifier, file_digests

_FILES = ["config.json", "model.safetensors"]


def check_name(store: Store, name: str) -> None:
    require(
        re.fullmatch(r"\w[\w.-]{0,99}", name),
        f"--name {name!r} can't be a model's name. Use letters, digits, dots, dashes and underscores.",
    )
    require(
        not timm.is_model(name) and name not in ("scratch", "pretrained"),
        f"{name} already has a meaning as a model. Choose another --name.",
    )
    require(
        _is_free(store, name),
        f"The store already has a model {name}, which is never overwritten. Choose another --name.",
    )


def free_names(store: Store, name: str | None, role: str) -> Iterator[str]:
    """`name` while it is free, else numbered names."""
    numbered = (f"{name or role}-{number}" for number in count(1))
    if name and _is_free(store, name):
        yield name
    yield from (candidate for candidate in numbered if _is_free(store, candidate))


def save(store: Store, classifier: Classifier, record: Model, names: Iterator[str]) -> Model:
    """Write the files under the first name that can be had, then the record that makes them a model."""
    folder = next(filter(_claim, map(store.model_folder, names)))
    try:
        write_model(classifier, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    store.keep_classes(classifier.classes)
    record = replace(record, name=folder.name, files=file_digests(folder, _FILES))
    return store.catalog.put(lambda: record)


def write_model(classifier: Classifier, folder: Path) -> None:
    config, view = {"label_names": classifier.classes}, asdict(classifier.preprocessing)
    save_for_hf(classifier.network, str(folder), model_config=config, data_config=view, safe_serialization=True)


def _is_free(store: Store, name: str) -> bool:
    return not store.catalog.find(Model, name) and not store.model_folder(name).exists()


def _claim(folder: Path) -> bool:
    """Another run may have taken the name while we trained."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
