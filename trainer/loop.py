"""The step loop."""

import copy
import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn import functional

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.trainer.checkpoints import Checkpoints, Stateful
from nslabels.trainer.feed import Tensors
from nslabels.trainer.recipe import Recipe
from nslabels.vision.compiling import Compiled, Forward
from nslabels.vision.hardware import autocast, seed_device, tune
from nslabels.vision.preprocessing import Normalize

_WARMUP = 0.05  # of the steps
_AVERAGE_EVERY = 4
REPORT_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Fitted:
    network: nn.Module  # the moving average, on the CPU
    loss: float
    seconds: float
    waited: float  # of those seconds, for data


def fit(
    network: nn.Module,
    normalize: Normalize,
    batches: Callable[[range], Generator[Tensors, None, None]],
    recipe: Recipe,
    device: torch.device,
    checkpoints: Checkpoints,
    reporter: Reporter,
) -> Fitted:
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    normalize.to(device)
    tune(device)
    average = Average(network, recipe.ema_decay)
    forward: Forward = Compiled(network, reporter, training=True) if recipe.compile else network
    optimizer = create_optimizer_v2(network, "adamw", recipe.lr, recipe.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
    state: dict[str, Stateful] = {"network": network, "average": average.network, "adamw": optimizer, "scaler": scaler}
    steps = range(checkpoints.restore(state), recipe.steps)
    meter = Meter(recipe, checkpoints, reporter)

    with closing(batches(steps)) as fed:
        for step, (canvases, targets, weights) in zip(steps, fed, strict=True):
            meter.fed()
            # All randomness follows from the step's number, so a resumed run is the same run.
            rng = np.random.default_rng([recipe.seed, step])
            seed_device(device, int(rng.integers(2**63)))
            pixels = recipe.noise(canvases, recipe.img_size, rng)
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
            if checkpoints.due and step + 1 < recipe.steps:
                meter.require_finite([loss, *network.state_dict().values()], step + 1)
                checkpoints.save(step + 1, state, average.saved())
            meter.stepped(step + 1, loss.detach())

    meter.require_finite(average.network.state_dict().values(), recipe.steps)
    seconds = time.perf_counter() - meter.started
    return Fitted(network=average.saved(), loss=meter.loss, seconds=seconds, waited=meter.waited)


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


class Meter:
    """Reports progress. It reads the loss only now and then, since that waits for the device."""

    def __init__(self, recipe: Recipe, checkpoints: Checkpoints, reporter: Reporter) -> None:
        self._recipe, self._checkpoints, self._reporter = recipe, checkpoints, reporter
        self._losses: list[Tensor] = []
        self.loss, self.waited = math.nan, 0.0
        self.started = self._reported = self._stepped = time.perf_counter()
        if checkpoints.step:
            reporter.note(f"Resuming after step {checkpoints.step:,} of {recipe.steps:,}.")
        reporter.advance("Training", checkpoints.step * recipe.batch_size, recipe.steps * recipe.batch_size)

    def fed(self) -> None:
        self.waited += time.perf_counter() - self._stepped

    def stepped(self, done: int, loss: Tensor) -> None:
        self._losses.append(loss)
        steps, batch = self._recipe.steps, self._recipe.batch_size
        if done == steps or time.perf_counter() - self._reported >= REPORT_SECONDS:
            mean = torch.stack(self._losses).mean()
            self.require_finite([mean], done)
            self.loss, self._losses, self._reported = mean.item(), [], time.perf_counter()
            self._reporter.advance("Training", done * batch, steps * batch, f"loss {self.loss:.3f}")
        self._stepped = time.perf_counter()

    def require_finite(self, tensors: Iterable[Tensor], step: int) -> None:
        good = self._checkpoints
        kept = f" The last good weights, of step {good.step:,}, are kept: --init {good.folder}" if good.step else ""
        require(
            all(tensor.isfinite().all() for tensor in tensors),
            f"Training diverged to NaN or infinity by step {step:,}, and no model was saved. "
            f"Lower --lr from {self._recipe.lr:g}, or try --precision fp32.{kept}",
        )
