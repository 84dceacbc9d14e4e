"""The step loop."""

import copy
import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn import functional

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.trainer.feed import Tensors
from nslabels.trainer.recipe import Recipe
from nslabels.vision.compiling import Compiled, Forward
from nslabels.vision.hardware import autocast, tune
from nslabels.vision.preprocessing import Normalize

_WARMUP = 0.05  # of the steps
_AVERAGE_EVERY = 4
_REPORT_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Fitted:
    network: nn.Module  # the moving average, on the CPU
    loss: float
    seconds: float
    waited: float  # of those seconds, for data


def fit(
    network: nn.Module,
    normalize: Normalize,
    batches: Generator[Tensors, None, None],
    recipe: Recipe,
    device: torch.device,
    reporter: Reporter,
) -> Fitted:
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    normalize.to(device)
    tune(device)
    average = Average(network, recipe.ema_decay)
    forward: Forward = Compiled(network, reporter, training=True) if recipe.compile else network
    optimizer = create_optimizer_v2(network, "adamw", recipe.lr, recipe.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
    meter = Meter(recipe, reporter)

    with closing(batches):
        for step, (canvases, targets, weights) in enumerate(batches):
            meter.fed()
            pixels = recipe.noise(canvases, recipe.img_size, np.random.default_rng([recipe.seed, step]))
            with autocast(device, recipe.precision):
                logits = forward(normalize(pixels))
            loss = (functional.cross_entropy(logits.float(), targets, reduction="none") * weights).mean()
            for group in optimizer.param_groups:
                group["lr"] = recipe.lr * schedule(step, recipe.steps)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.update(step + 1, last=step + 1 == recipe.steps)
            meter.stepped(step + 1, loss.detach())

    result = average.network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    meter.require_finite(all(tensor.isfinite().all() for tensor in result.state_dict().values()), recipe.steps)
    return Fitted(network=result, loss=meter.loss, seconds=time.perf_counter() - meter.started, waited=meter.waited)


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


class Meter:
    """Reports progress. It reads the loss only now and then, since that waits for the device."""

    def __init__(self, recipe: Recipe, reporter: Reporter) -> None:
        self._recipe, self._reporter = recipe, reporter
        self._losses: list[Tensor] = []
        self.loss, self.waited = math.nan, 0.0
        self.started = self._reported = self._stepped = time.perf_counter()
        reporter.advance("Training", 0, recipe.steps * recipe.batch_size)

    def fed(self) -> None:
        self.waited += time.perf_counter() - self._stepped

    def stepped(self, done: int, loss: Tensor) -> None:
        self._losses.append(loss)
        steps, batch = self._recipe.steps, self._recipe.batch_size
        if done == steps or time.perf_counter() - self._reported > _REPORT_SECONDS:
            self.loss = torch.stack(self._losses).mean().item()
            self.require_finite(math.isfinite(self.loss), done)
            self._reporter.advance("Training", done * batch, steps * batch, f"loss {self.loss:.3f}")
            self._losses, self._reported = [], time.perf_counter()
        self._stepped = time.perf_counter()

    def require_finite(self, finite: bool, step: int) -> None:
        require(
            finite,
            f"Training diverged to NaN or infinity by step {step:,}, and no model was saved. "
            f"Lower --lr from {self._recipe.lr:g}, or try --precision fp32.",
        )
