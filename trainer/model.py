"""The network to train: its starting weights, its head, and its dropout and stochastic depth."""

import copy
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nslabels.errors import NslabelsError, first_line, require
from nslabels.options.training import TrainOptions
from nslabels.progress import Reporter
from nslabels.store import Store, lineage, model_files
from nslabels.store.labels import class_index_map
from nslabels.store.records import Iteration
from nslabels.trainer.data import TrainBatch
from nslabels.vision import models
from nslabels.vision.models import Classifier, ModelSpec
from nslabels.vision.preprocessing import Normalize

_DROPS = {"drop": ("dropout", 0.2), "drop_path": ("stochastic depth", 0.1)}  # each option's name in words, and default
_IMPRINTED_STD = 2.0  # of the logits


def choose_start(store: Store, options: TrainOptions, source: Iteration | None, default: str) -> ModelSpec:
    """Return the weights to start from. By default a student of `source` starts where its teacher started."""
    if options.init not in (None, "scratch", "pretrained"):
        return _continued(store, str(options.init), options.model)
    name = options.model or default
    scratch = options.init == "scratch"
    source = source and lineage.behind_snapshots(store, source)
    if options.model is None and source and source.teacher_digest:  # imported labels have no teacher to copy
        teacher = lineage.stored_model(store, source.teacher_digest)
        # A head on frozen features is itself the best start, since it has its backbone's weights untouched.
        name = source.teacher if teacher is None else teacher.name if teacher.is_head else teacher.origin
        scratch |= options.init is None and teacher is not None and not teacher.pretrained
    spec = models.resolve(store, name)
    if options.init == "pretrained" and not spec.pretrained:
        tagged = f"{spec.name}.{getattr(timm.get_pretrained_cfg(spec.name), 'tag', '')}"
        require(tagged in timm.list_pretrained(), f"timm has no pretrained weights for {spec.name}.")
        return models.resolve(store, tagged)
    return replace(spec, pretrained=False) if scratch else spec


def _continued(store: Store, init: str, model: str | None) -> ModelSpec:
    spec = models.resolve(store, init)
    require(spec.pretrained, f"{init} has no weights. --init takes scratch, pretrained or a trained model.")
    require(
        model is None or models.resolve(store, model).config["architecture"] == spec.config["architecture"],
        f"--init {init} is not a {model}. Leave out --model to continue from {init}.",
    )
    return spec


def build_network(spec: ModelSpec, options: TrainOptions, size: tuple[int, int]) -> nn.Module:
    """Create the network, with the rates of dropout and stochastic depth that it accepts."""
    arguments: dict[str, object] = {f"{name}_rate": rate for name, rate in _drop_rates(options).items()}
    if spec.config.get("fixed_input_size"):
        arguments["img_size"] = size[0] if size[0] == size[1] else size
    while True:
        try:
            return models.create(spec, **arguments)
        except TypeError as error:  # its message names the argument that this architecture refuses
            arguments = {name: value for name, value in arguments.items() if name not in str(error)}


def _drop_rates(options: TrainOptions) -> dict[str, float]:
    given = {name: getattr(options, name) for name in _DROPS}
    return {name: _DROPS[name][1] if rate is None else rate for name, rate in given.items()}


def set_classes(network: Any, spec: ModelSpec, classes: list[str]) -> bool:
    """Give the network a head for `classes`. Return whether it is trained: an old head that knew them all is kept."""
    known = models.class_names(network, spec)
    if known == classes:
        return True
    old = network.get_classifier()
    rows = class_index_map(classes, known or [])
    network.reset_classifier(len(classes))
    new = network.get_classifier()
    if not (isinstance(new, nn.Linear) and isinstance(old, nn.Linear) and (rows >= 0).all()):
        return False
    new.load_state_dict({name: tensor[rows] for name, tensor in old.state_dict().items()})
    return True


def with_real_drop_rates(
    network: Any, spec: ModelSpec, options: TrainOptions, size: tuple[int, int], reporter: Reporter
) -> TrainOptions:
    """Return `options` with the rates that the network really has. Some architectures accept one and ignore it."""
    trial = copy.deepcopy(network).train()
    try:
        with torch.no_grad(), _DropoutDetector() as detector:
            trial(torch.zeros(2, models.channels(network), *size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise NslabelsError(
            f"{spec.name} can't take images of {options.img_size} px ({first_line(error)}). Change --img-size."
        ) from None
    present = {"drop": detector.seen, "drop_path": any(getattr(each, "drop_prob", 0) > 0 for each in network.modules())}
    rates = _drop_rates(options)
    for name, (words, _) in _DROPS.items():
        if rates[name] and not present[name]:
            require(not getattr(options, name), f"{spec.name} has no {words}. Leave out --{name.replace('_', '-')}.")
            reporter.note(f"{spec.name} has no {words}, so it trains without.")
            rates[name] = 0.0
    return replace(options, drop=rates["drop"], drop_path=rates["drop_path"])


class _DropoutDetector(TorchFunctionMode):
    """Watches a forward pass for a call of dropout that drops something."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.dropout, functional.dropout2d) and kwargs["p"] > 0 and kwargs["training"]:
            self.seen = True
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def imprint_head(start: Classifier, batches: Iterable[TrainBatch], device: torch.device) -> None:
    """Set a new head to the classes' mean features (weight imprinting). A random one would first wreck the backbone."""
    network: Any = start.network.to(device).eval()
    head = network.get_classifier()
    if not isinstance(head, nn.Linear) or head.bias is None:
        return
    normalize = Normalize(start.preprocessing).to(device)
    height, width = start.preprocessing.size
    seen = []
    for images, targets, weights in batches:
        top = (images.shape[2] - height) // 2
        left = (images.shape[3] - width) // 2
        maps = network.forward_features(normalize(images[:, :, top : top + height, left : left + width]))
        seen.append((network.forward_head(maps, pre_logits=True).flatten(1), targets * weights[:, None]))
    features, mass = map(torch.cat, zip(*seen, strict=True))
    means = mass.T @ features / mass.sum(0)[:, None].clamp(min=1e-6)
    directions = functional.normalize(means - means.mean(0))
    std = ((features - means.mean(0)) @ directions.T).std()
    if std > 1e-6 and directions.shape == head.weight.shape:
        head.weight.copy_(directions * _IMPRINTED_STD / std)
        head.bias.copy_(-head.weight @ means.mean(0))


def check_name(store: Store, name: str | None, job: str) -> None:
    """Refuse a `--name` that `job` could not save its model under."""
    if name is None:
        return
    require(
        re.fullmatch(r"\w[\w.-]{0,99}", name),
        f"--name {name!r} can't be a model's name. Use letters, digits, dots, dashes and underscores.",
    )
    require(
        not timm.is_model(name) and name not in ("scratch", "pretrained"),
        f"{name} already has a meaning as a model. Choose another --name.",
    )
    model_files.require_free(store, name, job)
