"""From a model's name to a network: one in the store, in timm, on the hub or in a folder."""

import difflib
import json
import pickle
import re
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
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
from nslabels.vision import open_clip_models
from nslabels.vision.hub import Checkpoint, Repository, download_error
from nslabels.vision.open_clip_models import OpenClipModel
from nslabels.vision.preprocessing import Preprocessing

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


@dataclass(frozen=True)
class ModelSpec:
    """A spec says how to build a network, and where its weights are."""

    name: str  # as the catalogue records it
    timm_name: str
    pretrained: bool
    record: Model | None = None
    checkpoint: Checkpoint | None = field(default=None, compare=False)  # if timm can't load the weights by name
    open_clip: OpenClipModel | None = field(default=None, compare=False)  # if it is such a model's image tower

    @property
    def from_timm(self) -> bool:
        """Return whether it is one of the models that timm lists."""
        return ":" not in self.timm_name and self.checkpoint is None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Return timm's `pretrained_cfg`, without loading the weights."""
        with torch.device("meta"):
            network: Any = create(replace(self, pretrained=False))
        return dict(network.pretrained_cfg)


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A classifier is a trained network, with all that is needed to use it."""

    name: str
    network: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    columns: list[int] | None = None  # the outputs that `classes` name, if not all

    @cached_property
    def digest(self) -> str:
        """Return a hash of its classes, preprocessing and weights, as they were when first asked for."""
        digest = xxhash.xxh3_128(json.dumps([self.classes, asdict(self.preprocessing)]).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def resolve(store: Store, name: str) -> ModelSpec:
    """Return the model that a name stands for. A name in the store comes first, then a path, then timm's names."""
    if record := store.catalog.find(Model, name):
        return ModelSpec(name, f"local-dir:{fetch(store, record)}", True, record)
    if fs.is_remote(name):
        return ModelSpec(name, f"local-dir:{fetch_folder(fs.resolve(name))}", True)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _from_repository(Repository(name.partition(":")[2], local=False))
    path = Path(fs.resolve(name.removeprefix("local-dir:")))
    if any((path / config).is_file() for config in (open_clip_models.CONFIG, "config.json")):
        return _from_repository(Repository(str(path), local=True))
    architecture, _, tag = name.partition(".")
    if timm.is_model(architecture):
        tagged = timm.list_pretrained(f"{architecture}.*")
        require(not tag or name in tagged, f"timm has no weights {name}. It has: {listing(tagged) or 'none'}.")
        return ModelSpec(name, name, pretrained=bool(tag))
    # If the first part is a folder here, it is a mistyped path, and must not fetch a stranger's model.
    if _HUB_NAME.fullmatch(name) and not path.parent.exists():
        return _from_repository(Repository(name, local=False))
    known = [model.name for model in store.catalog.all(Model)] + timm.list_models() + timm.list_pretrained()
    close = difflib.get_close_matches(name, known)
    hint = f"Did you mean {listing(close)}? " if close else ""
    raise NslabelsError(
        f"Unknown model {name}. {hint}A model is a name in the store, a timm name, hf-hub:owner/repo, "
        "or a folder that timm, transformers or open_clip saved."
    )


def _from_repository(repository: Repository) -> ModelSpec:
    """Return the model in a folder or on the hub, whichever library saved it."""
    name = repository.name
    timm_spec = ModelSpec(name, f"local-dir:{name}" if repository.local else name, True)
    if repository.has(open_clip_models.CONFIG):
        try:
            model = OpenClipModel.read(repository)
            tower = model.image_tower()
        except NslabelsError:
            if _is_timm_repository(repository):  # timm's own conversion of a tower that is not supported here
                return timm_spec
            raise
        return ModelSpec(name, tower.architecture, True, checkpoint=tower, open_clip=model)
    repository.file("config.json")
    return timm_spec


def _is_timm_repository(repository: Repository) -> bool:
    return repository.has("config.json") and "architecture" in repository.read_json("config.json")


def create(spec: ModelSpec, **options: Any) -> nn.Module:
    """Build the network. A TypeError means that the architecture does not take one of `options`."""
    try:
        return _create(spec, options)
    except NslabelsError:
        raise
    except Exception as error:  # timm, the hub and the weight formats raise many kinds
        if isinstance(error, TypeError) and any(option in str(error) for option in options):
            raise
        raise _load_error(spec.name, error) from error


def _create(spec: ModelSpec, options: dict[str, Any]) -> nn.Module:
    if spec.checkpoint is None:
        return timm.create_model(spec.timm_name, pretrained=spec.pretrained, **options)
    config = dict(spec.checkpoint.pretrained_cfg)
    if spec.pretrained:
        config["state_dict"] = spec.checkpoint.read_weights()
    arguments = spec.checkpoint.model_args | options
    network: Any = timm.create_model(spec.timm_name, pretrained=spec.pretrained, pretrained_cfg=config, **arguments)
    network.pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
    return network  # type: ignore[no-any-return]


def _load_error(name: str, error: Exception) -> NslabelsError:
    if isinstance(error.__cause__, pickle.UnpicklingError):
        return NslabelsError(
            f"The checkpoint of {name} holds more than weights, and loading it could run code. "
            "Save its state dict as model.safetensors."
        )
    return download_error(name, error) or NslabelsError(f"Can't load model {name}: {first_line(error)}")


def load(store: Store, name: str | None) -> Classifier:
    """Return a model that is fit to classify: by default the store's newest promoted one."""
    if name is None:
        promoted = store.promoted_model()
        if promoted is None:
            raise NslabelsError(
                "The store has no model yet. Run `nslabels train`, or name a pretrained one such as resnet50.a1_in1k."
            )
        name = promoted.name
    spec = resolve(store, name)
    if not spec.pretrained:
        tagged = timm.list_pretrained(f"{name}.*")
        raise NslabelsError(
            f"{name} has no weights tag, so it is untrained and its labels would be noise. "
            + (f"Name its weights, such as {tagged[0]}, or train" if tagged else "Train")
            + f" it with `nslabels train --model {name}`."
        )
    network = create(spec).eval()
    classes = class_names(network, spec)
    if classes is None:
        raise NslabelsError(
            f"{name} has no trained head with named classes. Train one with `nslabels train --model {name}`; "
            "or, if it has a head, list the classes in order as `label_names` in its config.json."
        )
    return Classifier(name=spec.name, network=network, classes=classes, preprocessing=Preprocessing.of(network))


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
    """Return the catalogue's record of a model, also if it was reached by a path."""
    return store.catalog.find(Model, classifier.name) or lineage.stored_model(store, classifier.digest)


def records_of(store: Store, classifiers: list[Classifier]) -> list[Model]:
    return [record for classifier in classifiers if (record := record_of(store, classifier))]


def class_names(network: Any, spec: ModelSpec) -> list[str] | None:
    """Return the distinct, readable names of a trained head's classes; None if they are not known."""
    config, count = network.pretrained_cfg, network.num_classes
    if not spec.pretrained or count < 2:
        return None
    check_classes(count, spec.name)
    if names := config.get("label_names"):
        ordered = [names.get(str(index)) for index in range(len(names))] if isinstance(names, dict) else names
        require(
            len(ordered) == count and None not in ordered,
            f"{spec.name} has {count} outputs, but its label_names do not name each once. Mend its config.json.",
        )
        return _distinct([class_name(str(name)) for name in ordered], range(count))
    # timm knows ImageNet's classes by their count alone, so ask too that the weights' tag says ImageNet.
    subset = timm.data.infer_imagenet_subset(network)
    if subset is None or not (spec.from_timm or "in" in (config.get("tag") or "")):
        return None
    return list(imagenet_names(subset).values())


@cache
def imagenet_names(subset: str = "imagenet-1k") -> dict[str, str]:
    """Return each WordNet id's class name, in the order of a model's outputs."""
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
