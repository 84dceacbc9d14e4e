"""A trained model's name and its files, in timm's format."""

import re
import tempfile
from dataclasses import asdict
from pathlib import Path

import timm
from safetensors import SafetensorError
from timm.models import save_for_hf

from nslabels.errors import require
from nslabels.store import Store, model_files
from nslabels.store.records import Claim, Model
from nslabels.vision.models import Classifier


def check_name(store: Store, name: str, job: str) -> None:
    require(
        re.fullmatch(r"\w[\w.-]{0,99}", name),
        f"--name {name!r} can't be a model's name. Use letters, digits, dots, dashes and underscores.",
    )
    require(
        not timm.is_model(name) and name not in ("scratch", "pretrained"),
        f"{name} already has a meaning as a model. Choose another --name.",
    )
    ours = (claim := store.catalog.find(Claim, name)) and claim.job == job
    require(
        ours or model_files.is_free(store, name, job),
        f"The store already has a model {name}, which is never overwritten. Choose another --name."
        if store.catalog.find(Model, name)
        else f"An unfinished training or a stray folder has the name {name}. Choose another --name, or see `gc`.",
    )


def files_of(classifier: Classifier) -> dict[str, bytes]:
    config, view = {"label_names": classifier.classes}, asdict(classifier.preprocessing)
    with tempfile.TemporaryDirectory(prefix="nslabels-") as folder:
        try:
            save_for_hf(classifier.network, folder, model_config=config, data_config=view, safe_serialization=True)
        except SafetensorError as error:
            raise OSError(f"Can't write the model in {folder}: {error}") from None
        return {name: Path(folder, name).read_bytes() for name in model_files.FILES}
