"""The network to train: its starting weights, its head, and noise that is really there."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nslabels.errors import NslabelsError, first_line, require
from nslabels.progress import Reporter
from nslabels.store import Store, lineage
from nslabels.store.labels import class_index_map
from nslabels.store.records import Iteration
from nslabels.trainer.feed import Tensors
from nslabels.vision import models
from nslabels.vision.models import ModelSpec
from nslabels.vision.preprocessing import Normalize, Preprocessing

_DROPS = {"drop": ("dropout", 0.2), "drop_path": ("stochastic depth", 0.1)}
_IMPRINTED_SPREAD = 2.0  # of the logits


@dataclass(frozen=True)
class Student:
    network: nn.Module
    drops: dict[str, float]  # the rates of `drop` and `drop_path` that it really has
    new_head: bool


def choose_origin(store: Store, model: str | None, init: str | None, source: Iteration | None, first: str) -> ModelSpec:
    """By default a student starts where its teacher started, and a teacher from `first`."""
    if init not in (None, "scratch", "pretrained"):
        start = models.resolve(store, str(init))
        require(start.pretrained, f"{init} has no weights. --init takes scratch, pretrained or a trained model.")
        require(
            model is None or _architecture(models.resolve(store, model)) == _architecture(start),
            f"--init {init} is not a {model}. Leave out --model to continue from {init}.",
        )
        return start
    source = source and lineage.behind_snapshots(store, source)
    if source and not source.teacher_digest:  # imported, so there is no teacher to copy
        source = None
    teacher = lineage.stored_model(store, source.teacher_digest) if source and not model else None
    origin = models.resolve(store, model or (teacher.origin if teacher else source.teacher if source else first))
    if init == "pretrained" and not origin.pretrained:
        tagged = f"{origin.name}.{getattr(timm.get_pretrained_cfg(origin.name), 'tag', '')}"
        require(tagged in timm.list_pretrained(), f"timm has no pretrained weights for {origin.name}.")
        return models.resolve(store, tagged)
    scratch = init == "scratch" or (init is None and teacher is not None and not teacher.pretrained)
    return replace(origin, pretrained=False) if scratch else origin


def _architecture(origin: ModelSpec) -> str:
    return str(origin.config["architecture"])


def build(origin: ModelSpec, classes: list[str], size: int, asked: dict[str, Any], reporter: Reporter) -> Student:
    drops = {name: asked.get(name, default) for name, (_, default) in _DROPS.items()}
    options = {f"{name}_rate": rate for name, rate in drops.items()}
    if origin.config.get("fixed_input_size"):
        options["img_size"] = size
    network = _create(origin, options)
    new_head = not _fit_head(network, models.class_names(network, origin), classes)

    present = _noise_present(network, origin, size)
    for name, (word, _) in _DROPS.items():
        if drops[name] and name not in present:
            require(name not in asked, f"{origin.name} has no {word}. Leave out --{name.replace('_', '-')}.")
            reporter.note(f"{origin.name} has no {word}, so it trains without.")
            drops[name] = 0.0
    return Student(network, drops, new_head)


def _create(origin: ModelSpec, options: dict[str, Any]) -> nn.Module:
    """Create the network, without any of `options` that its architecture refuses."""
    try:
        return models.create(origin, **options)
    except TypeError as error:
        return _create(origin, {name: value for name, value in options.items() if name not in str(error)})


def _fit_head(network: Any, known: list[str] | None, classes: list[str]) -> bool:
    """Give the network a head for `classes`. True if a trained head knew them all, by name, and has carried over."""
    if known == classes:
        return True
    old, rows = network.get_classifier(), class_index_map(classes, known or [])
    network.reset_classifier(len(classes))
    new = network.get_classifier()
    if not (isinstance(new, nn.Linear) and isinstance(old, nn.Linear) and (rows >= 0).all()):
        return False
    new.load_state_dict({name: tensor[rows] for name, tensor in old.state_dict().items()})
    return True


@torch.no_grad()
def imprint(network: Any, batches: Iterable[Tensors], view: Preprocessing) -> None:
    """Start a new head from the classes' mean features. A random one would first wreck the pretrained features."""
    head = network.get_classifier()
    if not isinstance(head, nn.Linear) or head.bias is None:
        return
    normalize, seen = Normalize(view).to(head.weight.device), []
    for canvases, targets, weights in batches:
        top, left = ((have - want) // 2 for have, want in zip(canvases.shape[2:], view.size, strict=True))
        centre = canvases[:, :, top : top + view.size[0], left : left + view.size[1]]
        maps = network.eval().forward_features(normalize(centre))
        seen.append((network.forward_head(maps, pre_logits=True).flatten(1), targets * weights[:, None]))
    features, mass = map(torch.cat, zip(*seen, strict=True))
    means = mass.T @ features / mass.sum(0)[:, None].clamp(min=1e-6)
    directions = functional.normalize(means - means.mean(0))
    spread = ((features - means.mean(0)) @ directions.T).std()
    if spread > 1e-6 and directions.shape == head.weight.shape:
        head.weight.copy_(directions * _IMPRINTED_SPREAD / spread)
        head.bias.copy_(-head.weight @ means.mean(0))


class _DropoutSpy(TorchFunctionMode):
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.dropout, functional.dropout2d) and kwargs["p"] > 0 and kwargs["training"]:
            self.seen = True
        return function(*args, **(kwargs or {}))


def _noise_present(network: Any, origin: ModelSpec, size: int) -> set[str]:
    """Some architectures accept a rate and ignore it, so watch a forward pass. That also tries the image size."""
    trial, spy = copy.deepcopy(network).train(), _DropoutSpy()
    try:
        with torch.no_grad(), spy:
            trial(torch.zeros(2, models.channels(network), size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise NslabelsError(
            f"{origin.name} can't take images of {size} px ({first_line(error)}). Change --img-size."
        ) from None
    paths = any(getattr(module, "drop_prob", 0) > 0 for module in network.modules())
    return {name for name, found in (("drop", spy.seen), ("drop_path", paths)) if found}
