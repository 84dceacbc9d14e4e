"""From a model's name to a network: one in the store, in timm, on the hub or in a folder."""

import difflib
import json
import pickle
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import timm
import torch
import xxhash
from safetensors import SafetensorError
from timm.models import save_for_hf
from torch import nn

from nslabels import fs
from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.store import Store, lineage
from nslabels.store.model_files import FILES, fetch, fetch_folder
from nslabels.store.records import Model
from nslabels.vision import open_clip_models, timm_checkpoints, transformers_models
from nslabels.vision.class_names import current_names, in_store, saved_names
from nslabels.vision.class_names import imagenet_names as imagenet_names
from nslabels.vision.hub import Checkpoint, Repository, download_error
from nslabels.vision.merged_head import is_merged, merge_outputs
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
    store: Store | None = field(default=None, compare=False)  # whose names for the classes apply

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

    @cached_property
    def digest(self) -> str:
        """Return a hash of its classes, preprocessing and weights, as they were when first asked for."""
        digest = xxhash.xxh3_128(json.dumps([self.classes, asdict(self.preprocessing)]).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def with_classes(self, names: Sequence[str | None]) -> "Classifier":
        """Return the same model, with the same digest, under these names for its classes.

        Classes that get the same name are merged, by adding their probabilities. Those that get None are left out.
        """
        outputs: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            if name is not None:
                outputs.setdefault(name, []).append(index)
        require(len(outputs) > 1, f"{self.name} has fewer than two classes left. Train a new model.")
        network = self.network if len(outputs) == len(names) else merge_outputs(self.network, list(outputs.values()))
        renamed = replace(self, network=network, classes=list(outputs))
        vars(renamed)["digest"] = self.digest
        return renamed


def resolve(store: Store, name: str) -> ModelSpec:
    """Return the model that a name stands for. A name in the store comes first, then a path, then timm's names."""
    return replace(_find(store, name), store=store)


def _find(store: Store, name: str) -> ModelSpec:
    if record := store.catalog.find(Model, name):
        return ModelSpec(name, f"local-dir:{fetch(store, record)}", True, record)
    if fs.is_remote(name):
        return ModelSpec(name, f"local-dir:{fetch_folder(fs.resolve(name))}", True)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _from_repository(Repository(name.partition(":")[2], local=False))
    path = Path(fs.resolve(name.removeprefix("local-dir:")))
    if any((path / config).is_file() for config in (open_clip_models.CONFIG, "config.json")):
        return _from_repository(Repository(str(path), local=True))
    if path.suffix and path.is_file():
        with _explained(name):
            return _from_checkpoint(str(path), timm_checkpoints.read(path))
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
        "a folder that timm, transformers or open_clip saved, or a checkpoint from timm's train.py."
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
        return replace(_from_checkpoint(name, tower), open_clip=model)
    config = repository.read_json("config.json")
    if "architecture" in config:
        return timm_spec
    require("model_type" in config, f"The config.json of {name} is neither timm's nor that of a transformers model.")
    with _explained(name):
        return _from_checkpoint(name, transformers_models.read(repository))


def _from_checkpoint(name: str, checkpoint: Checkpoint) -> ModelSpec:
    return ModelSpec(name, checkpoint.architecture, True, checkpoint=checkpoint)


def _is_timm_repository(repository: Repository) -> bool:
    return repository.has("config.json") and "architecture" in repository.read_json("config.json")


def create(spec: ModelSpec, **options: Any) -> nn.Module:
    """Build the network. A TypeError means that the architecture does not take one of `options`."""
    with _explained(spec.name, options):
        if spec.checkpoint is None:
            return timm.create_model(spec.timm_name, pretrained=spec.pretrained, **options)
        config = dict(spec.checkpoint.pretrained_cfg)
        if spec.pretrained:
            config["state_dict"] = spec.checkpoint.read_weights()
        arguments = spec.checkpoint.model_args | options
        network = timm.create_model(spec.timm_name, pretrained=spec.pretrained, pretrained_cfg=config, **arguments)
    cast(dict[str, Any], network.pretrained_cfg).pop("state_dict", None)  # a second copy of the weights
    return network


@contextmanager
def _explained(name: str, options: Collection[str] = ()) -> Iterator[None]:
    """Turn a library's failure to load a model into our error, unless it only refuses one of `options`."""
    try:
        yield
    except NslabelsError:
        raise
    except Exception as error:  # timm, transformers, the hub and the weight formats raise many kinds
        if isinstance(error, TypeError) and any(option in str(error) for option in options):
            raise
        if isinstance(error.__cause__ or error, pickle.UnpicklingError):
            raise NslabelsError(
                f"The checkpoint of {name} holds more than weights, and loading it could run code. "
                "Save its state dict as model.safetensors."
            ) from None
        raise download_error(name, error) or NslabelsError(f"Can't load model {name}: {first_line(error)}") from error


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
        hint = f"Name its weights, such as {tagged[0]}, or train" if tagged else "Train"
        raise NslabelsError(
            f"{name} has no weights tag, so it is untrained and its labels would be noise. "
            f"{hint} it with `nslabels train --model {name}`."
        )
    network = create(spec).eval()
    names = saved_names(network, spec.name, listed_by_timm=spec.from_timm)
    if names is None:
        raise NslabelsError(
            f"{name} has no trained head with named classes. Train one with `nslabels train --model {name}`; "
            f"or, if it has a head, list the classes in order {_where_classes_go(spec)}."
        )
    saved = Classifier(name=spec.name, network=network, classes=names, preprocessing=Preprocessing.of(network))
    current = current_names(names, store)
    return saved if current == names else saved.with_classes(current)


def _where_classes_go(spec: ModelSpec) -> str:
    if spec.timm_name == transformers_models.ARCHITECTURE:
        return "as `id2label` in its config.json"
    if Path(spec.name).is_file():
        return f"in a file {timm_checkpoints.CLASSES_FILE} beside it, one to a line"
    return "as `label_names` in its config.json"


def model_files(classifier: Classifier) -> dict[str, bytes]:
    """Return the files of a saved model's folder, by name.

    They are in timm's format. timm records the arguments that it built the network with, such as `img_size`, `depth`
    and `global_pool`, as `model_args`, so `timm.create_model("local-dir:FOLDER", pretrained=True)` rebuilds it.
    """
    require(
        not is_merged(classifier.network),
        f"Classes of {classifier.name} have been merged or dropped, which timm's format can't hold. Train a new model.",
    )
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
    """Return the store's name for each output of a network that `create` made, or None if they are not known."""
    names = saved_names(network, spec.name, listed_by_timm=spec.from_timm) if spec.pretrained else None
    if names is None or spec.store is None:
        return names
    return spec.store.class_changes.renamed(in_store(names, spec.store))


def channels(network: Any) -> int:
    return int(network.pretrained_cfg["input_size"][0])


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
