"""From a model's name to a network: one in the store, in timm, on the hub or in a folder."""

import difflib
import json
import pickle
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
import xxhash
from safetensors import SafetensorError
from timm.models import save_for_hf
from torch import nn

from nslabels import fs
from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io.cells import class_name
from nslabels.limits import check_classes
from nslabels.store import Store, lineage
from nslabels.store.model_files import FILES, fetch, fetch_folder
from nslabels.store.records import Model
from nslabels.vision.preprocessing import Preprocessing


@dataclass(frozen=True)
class ModelSpec:
    """Where a network comes from."""

    name: str  # as the catalogue records it
    timm_name: str
    pretrained: bool
    record: Model | None = None

    @property
    def from_timm(self) -> bool:
        return ":" not in self.timm_name

    @cached_property
    def config(self) -> dict[str, Any]:
        """timm's, without loading the weights."""
        with torch.device("meta"):
            network: Any = create(replace(self, pretrained=False))
        return dict(network.pretrained_cfg)


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A trained network, with all that is needed to use it."""

    name: str
    network: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    columns: list[int] | None = None  # the outputs that `classes` name, if not all

    @cached_property
    def digest(self) -> str:
        """Of its weights, as they were when this was first asked for."""
        digest = xxhash.xxh3_128(json.dumps([self.classes, asdict(self.preprocessing)]).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def resolve(store: Store, name: str) -> ModelSpec:
    """A name in the store comes first. A timm name is pretrained if it has a weights tag."""
    if record := store.catalog.find(Model, name):
        return ModelSpec(name, f"local-dir:{fetch(store, record)}", True, record)
    if fs.is_remote(name):
        return ModelSpec(name, f"local-dir:{fetch_folder(fs.resolve(name))}", True)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return ModelSpec(name, name, True)
    folder = Path(fs.resolve(name.removeprefix("local-dir:")))
    if (folder / "config.json").is_file():
        return ModelSpec(str(folder), f"local-dir:{folder}", True)
    architecture, _, tag = name.partition(".")
    if timm.is_model(architecture):
        tagged = timm.list_pretrained(f"{architecture}.*")
        require(not tag or name in tagged, f"timm has no weights {name}. It has: {listing(tagged) or 'none'}.")
        return ModelSpec(name, name, bool(tag))
    known = [model.name for model in store.catalog.all(Model)] + timm.list_models() + timm.list_pretrained()
    close = difflib.get_close_matches(name, known)
    raise NslabelsError(
        f"Unknown model {name}. "
        + (f"Did you mean {listing(close)}? " if close else "")
        + "A model is a name in the store, a timm name, hf-hub:owner/repo, or a folder with timm's config.json."
    )


def create(origin: ModelSpec, **options: Any) -> nn.Module:
    """Build the network. A TypeError means that the architecture does not take one of `options`."""
    try:
        network: nn.Module = timm.create_model(origin.timm_name, pretrained=origin.pretrained, **options)
    except Exception as error:  # timm, the hub and the weight formats raise many kinds
        if isinstance(error, TypeError) and any(option in str(error) for option in options):
            raise
        if isinstance(error.__cause__, pickle.UnpicklingError):
            raise NslabelsError(
                f"The checkpoint of {origin.name} holds more than weights, and loading it could run code. "
                "Save its state dict as model.safetensors."
            ) from None
        local = origin.timm_name.startswith("local-dir:") or not origin.pretrained
        advice = "" if local else " Check the name and the network, or name a model on disk."
        raise NslabelsError(f"Can't load model {origin.name}: {first_line(error)}{advice}") from error
    return network


def load(store: Store, name: str | None) -> Classifier:
    """A model that is fit to classify: by default the store's newest promoted one."""
    if name is None:
        promoted = store.promoted_model()
        if promoted is None:
            raise NslabelsError(
                "The store has no model yet. Run `nslabels train`, or name a pretrained one such as resnet50.a1_in1k."
            )
        name = promoted.name
    origin = resolve(store, name)
    if not origin.pretrained:
        tagged = timm.list_pretrained(f"{name}.*")
        raise NslabelsError(
            f"{name} has no weights tag, so it is untrained and its labels would be noise. "
            + (f"Name its weights, such as {tagged[0]}, or train" if tagged else "Train")
            + f" it with `nslabels train --model {name}`."
        )
    network = create(origin).eval()
    classes = class_names(network, origin)
    if classes is None:
        raise NslabelsError(
            f"{name} has no trained head with named classes. Train one with `nslabels train --model {name}`; "
            "or, if it has a head, list the classes in order as `label_names` in its config.json."
        )
    return Classifier(name=origin.name, network=network, classes=classes, preprocessing=Preprocessing.of(network))


def model_files(classifier: Classifier) -> dict[str, bytes]:
    """Return the files of a saved model's folder, by name.

    They are in timm's format. timm records the arguments that it built the network with, such as `img_size`, `depth`
    and `global_pool`, as `model_args`, so `timm.create_model("local-dir:FOLDER", pretrained=True)` rebuilds it.
    """
    with tempfile.TemporaryDirectory(prefix="nslabels-") as folder:
        try:
            save_for_hf(
                classifier.network,
                folder,
                model_config={"label_names": classifier.classes},
                data_config=asdict(classifier.preprocessing),
                safe_serialization=True,
            )
        except SafetensorError as error:
            raise OSError(f"Can't write the model in {folder}: {error}") from None
        return {name: Path(folder, name).read_bytes() for name in FILES}


def record_of(store: Store, classifier: Classifier) -> Model | None:
    """The catalogue's record of a model, also if it was reached by a path."""
    return store.catalog.find(Model, classifier.name) or lineage.stored_model(store, classifier.digest)


def records_of(store: Store, classifiers: list[Classifier]) -> list[Model]:
    return [record for classifier in classifiers if (record := record_of(store, classifier))]


def class_names(network: Any, origin: ModelSpec) -> list[str] | None:
    """The distinct, readable names of a trained head's classes; None if they are not known."""
    config, count = network.pretrained_cfg, network.num_classes
    if not origin.pretrained or count < 2:
        return None
    check_classes(count, origin.name)
    if names := config.get("label_names"):
        ordered = [names.get(str(index)) for index in range(len(names))] if isinstance(names, dict) else names
        require(
            len(ordered) == count and None not in ordered,
            f"{origin.name} has {count} outputs, but its label_names do not name each once. Mend its config.json.",
        )
        return _distinct([class_name(str(name)) for name in ordered], range(count))
    # timm knows ImageNet's classes by their count alone, so ask too that the weights' tag says ImageNet.
    subset = timm.data.infer_imagenet_subset(network)
    if subset is None or not (origin.from_timm or "in" in (config.get("tag") or "")):
        return None
    return list(imagenet_names(subset).values())


def imagenet_names(subset: str = "imagenet-1k") -> dict[str, str]:
    """Each WordNet id's class name, in the order of a model's outputs."""
    info = timm.data.ImageNetInfo(subset)
    names = _distinct([text.partition(",")[0] for text in info.label_descriptions()], info.label_names())
    return dict(zip(info.label_names(), names, strict=True))


def _distinct(names: list[str], codes: Any) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({code})" for name, code in zip(names, codes, strict=True)]


def channels(network: Any) -> int:
    return int(network.pretrained_cfg["input_size"][0])


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
