"""The step loop."""

import copy
import math
from collections.abc import Generator, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from nslabels.progress import Reporter
from nslabels.trainer.feed import Tensors
from nslabels.trainer.kernels import FasterConvolutions, unstride_narrow_layers
from nslabels.trainer.recipe import Recipe
from nslabels.vision.backend import Compiled, Forward
from nslabels.vision.device import DTYPES, autocast, configure_backend, seed_device
from nslabels.vision.distributed import Ranks
from nslabels.vision.preprocessing import Normalize

_WARMUP = 0.05  # of the steps
_AVERAGE_EVERY = 4


class Loop:
    """A network in training, with its optimiser and moving average. `done` steps are behind it."""

    def __init__(
        self,
        network: nn.Module,
        normalize: Normalize,
        recipe: Recipe,
        device: torch.device,
        ranks: Ranks,
        reporter: Reporter,
    ) -> None:
        network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        configure_backend(device)
        self.network, self.average, self.done = network, Average(network, recipe.ema_decay), 0
        self._normalize, self._recipe, self._device, self._ranks = normalize.to(device), recipe, device, ranks
        _freeze(network, recipe.freeze)
        if device.type == "cpu":
            unstride_narrow_layers(network)
        eager_cpu = device.type == "cpu" and not recipe.compile
        self._kernels = FasterConvolutions(DTYPES[recipe.precision]) if eager_cpu else nullcontext()
        shared = network if ranks.alone else _shared(network, device)
        self._forward: Forward = (
            Compiled(shared, reporter, frozen=False, graphs=ranks.alone) if recipe.compile else shared
        )
        self._optimizer = create_optimizer_v2(network, "adamw", recipe.lr, recipe.weight_decay, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")

    def steps(self, batches: Iterable[Tensors], until: int) -> Generator[Tensor, None, None]:
        """Learn from each batch, which is this rank's share of it, and yield the loss on that share."""
        recipe, ranks = self._recipe, self._ranks
        for canvases, targets, weights in batches:
            # All randomness follows from the step's number, so a resumed run is the same run.
            rng = np.random.default_rng([recipe.seed, self.done])
            seed_device(self._device, int(rng.integers(2**62)) + ranks.rank)
            pixels = recipe.noise(canvases, recipe.img_size, rng, ranks.shard_mask(recipe.batch_size))
            with autocast(self._device, recipe.precision), self._kernels:
                logits = self._forward(self._normalize(pixels))
            losses = functional.cross_entropy(logits.float(), targets, reduction="none")
            loss = (losses * weights).sum() * (ranks.size / recipe.batch_size)
            for group in self._optimizer.param_groups:
                group["lr"] = recipe.lr * schedule(self.done, recipe.steps)
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            self.done += 1
            self.average.update(self.done, last=self.done == until)
            yield loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.done} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["step"]
        for name, part in self._parts().items():
            if state[name]:  # a scaler has no state unless it is in use
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        networks = {"network": self.network, "average": self.average.network}
        return networks | {"adamw": self._optimizer, "scaler": self._scaler}


def _shared(network: nn.Module, device: torch.device) -> nn.Module:
    """Each rank normalises by its own share of the batch, and the lead's statistics are the ones kept."""
    group = distributed.new_group(backend="nccl") if device.type == "cuda" else None
    return DistributedDataParallel(network, process_group=group, gradient_as_bucket_view=True)


def _freeze(network: nn.Module, share: float) -> None:
    """Fix the weights, and the batch-norm statistics, of this share of the layers from the input on."""
    layers = [module for module in network.modules() if list(module.parameters(recurse=False))]
    for layer in layers[: int(share * len(layers))]:
        layer.training = False
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate: a short ramp, then a cosine to zero."""
    through = (step + 0.5) / steps
    return min(through / _WARMUP, (1 + math.cos(math.pi * through)) / 2)


class Average:
    """A moving average of a network's weights and batch-norm statistics."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self._decay = copy.deepcopy(network).requires_grad_(False), decay
        self._ours, self._theirs = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.network, network)
        )

    def update(self, steps_done: int, *, last: bool) -> None:
        if last or steps_done % _AVERAGE_EVERY == 0:
            # Never look back much further than a tenth of the way, or the starting weights would linger.
            decay = min(self._decay, max(0, 1 - 10 / steps_done))
            torch._foreach_lerp_(self._ours, self._theirs, 1 - decay**_AVERAGE_EVERY)

    def saved(self) -> nn.Module:
        """A copy in the form that is written to disk."""
        result: nn.Module = copy.deepcopy(self.network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return result.eval()
