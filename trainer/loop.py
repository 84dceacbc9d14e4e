"""The training step, with its learning-rate schedule and its moving average of the weights."""

import copy
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from nslabels.progress import Reporter
from nslabels.trainer.augment import Augment
from nslabels.trainer.config import TrainConfig
from nslabels.trainer.cpu_fixes import FasterConvolutions, unstride_narrow_layers
from nslabels.trainer.data import TrainBatch
from nslabels.vision.backend import Compiled, Forward
from nslabels.vision.device import DTYPES, autocast, configure_backend, seed_device
from nslabels.vision.distributed import Ranks
from nslabels.vision.hardware import hardware
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import Normalize

_WARMUP = 0.05  # of the steps
_EMA_EVERY = 4  # steps


class Trainer:
    """A network in training, with its optimiser and its moving average. It has taken `step` steps."""

    def __init__(
        self, start: Classifier, config: TrainConfig, device: torch.device, ranks: Ranks, reporter: Reporter
    ) -> None:
        configure_backend(device)
        self.step = 0
        layout = hardware(device).training_layout
        self.network: nn.Module = start.network.to(device, memory_format=layout).train()  # type: ignore[call-overload]
        self.ema = ModelEma(self.network, config.ema_decay)
        self._config = config
        self._device = device
        self._ranks = ranks
        self._layout = layout
        self._size = start.preprocessing.size
        self._augment = Augment.of(config)
        self._normalize = Normalize(start.preprocessing).to(device)
        _freeze(self.network, config.freeze)

        self._kernels: AbstractContextManager[object] = nullcontext()
        if device.type == "cpu":
            unstride_narrow_layers(self.network)
            if not config.compile:
                self._kernels = FasterConvolutions(DTYPES[config.precision])
        shared = self.network if ranks.alone else _distribute(self.network, device, ranks)
        self._forward: Forward = shared
        if config.compile:
            self._forward = Compiled(shared, reporter, frozen=False, graphs=ranks.alone)
        layer_decay = config.layer_decay if config.layer_decay < 1 else None
        self._optimizer = create_optimizer_v2(
            self.network, "adamw", config.lr, config.weight_decay, layer_decay=layer_decay, fused=True
        )
        self._scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")

    def train_step(self, batch: TrainBatch, *, last: bool) -> Tensor:
        """Learn from this rank's share of a batch, and return its loss. The `last` step always reaches the average."""
        config = self._config
        images, targets, weights = batch
        # All randomness follows from the step's number, so a resumed training is the same training.
        rng = np.random.default_rng([config.seed, self.step])
        seed_device(self._device, int(rng.integers(2**62)) + self._ranks.rank)

        pixels = self._augment(images, self._size, rng, self._ranks.shard_mask(config.batch_size))
        with autocast(self._device, config.precision), self._kernels:
            logits = self._forward(self._normalize(pixels).contiguous(memory_format=self._layout))
        losses = functional.cross_entropy(logits.float(), targets, reduction="none")
        # The ranks' gradients are averaged, so this makes the loss the mean over the whole batch.
        loss = (losses * weights).sum() * (self._ranks.size / config.batch_size)

        for group in self._optimizer.param_groups:
            group["lr"] = config.lr * group.get("lr_scale", 1) * lr_schedule(self.step, config.steps)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.step += 1
        if last or self.step % _EMA_EVERY == 0:
            self.ema.update(self.step)
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, part in self._parts().items():
            if state[name]:  # a scaler has no state unless it is in use
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {"network": self.network, "ema": self.ema.network, "adamw": self._optimizer, "scaler": self._scaler}


class ModelEma:
    """An exponential moving average of a network's weights and batch-norm statistics. It is what gets saved."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._decay = decay
        self._averages = [tensor for tensor in self.network.state_dict().values() if tensor.is_floating_point()]
        self._weights = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]

    def update(self, step: int) -> None:
        # Early on it looks back only about a tenth of the way, or the starting weights would linger.
        decay = min(self._decay, max(0, 1 - 10 / step))
        torch._foreach_lerp_(self._averages, self._weights, 1 - decay**_EMA_EVERY)

    def on_cpu(self) -> nn.Module:
        """Return a copy in the form that is written to disk."""
        result: nn.Module = copy.deepcopy(self.network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return result.eval()


def lr_schedule(step: int, steps: int) -> float:
    """Return the share of the peak learning rate at a step: a linear warm-up, then a cosine to zero."""
    progress = (step + 0.5) / steps
    return min(progress / _WARMUP, (1 + math.cos(math.pi * progress)) / 2)


def _distribute(network: nn.Module, device: torch.device, ranks: Ranks) -> nn.Module:
    """Share the gradients between ranks. Each has its own batch-norm statistics, and rank 0's are the ones kept."""
    return DistributedDataParallel(network, process_group=ranks.gradient_group(device), gradient_as_bucket_view=True)


def _freeze(network: nn.Module, share: float) -> None:
    """Fix the weights and the batch-norm statistics of this share of the layers, from the input on."""
    layers = [module for module in network.modules() if list(module.parameters(recurse=False))]
    for layer in layers[: int(share * len(layers))]:
        layer.training = False
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
