"""What a training reports: progress as it goes, and metrics for the store and TensorBoard."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from nslabels.errors import NslabelsError
from nslabels.progress import Reporter
from nslabels.trainer.loop import schedule
from nslabels.trainer.recipe import Recipe
from nslabels.vision.distributed import Ranks

REPORT_SECONDS = 0.5
_POINTS = 100  # on the loss curve


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise NslabelsError("--tensorboard needs the extra of that name: run `pip install tensorboard`.") from None
    return SummaryWriter


class Meter:
    """Reads the loss only now and then, since that waits for the device."""

    def __init__(self, recipe: Recipe, ranks: Ranks, reporter: Reporter, board: str | None) -> None:
        self._recipe, self._ranks, self._reporter = recipe, ranks, reporter
        self._board, self._writer = board if ranks.is_rank0 else None, None
        self.points: list[tuple[int, str, float]] = []  # step, metric, value
        self._losses: list[Tensor] = []  # since the last point
        self.loss, self.seconds, self.waited, self._reported = math.nan, 0.0, 0.0, 0.0

    def stepped(self, done: int, loss: Tensor) -> None:
        """Afterwards `loss` is a recent mean, which is not finite if training has diverged."""
        recipe, ranks = self._recipe, self._ranks
        self._losses.append(loss)
        if done == recipe.steps or done % math.ceil(recipe.steps / _POINTS) == 0:
            self.loss, self._losses = sum(ranks.all_gather(self._mean)) / ranks.size, []
            self.record(done, "loss", self.loss)
            self.record(done, "lr", recipe.lr * schedule(done - 1, recipe.steps))
        if done == recipe.steps or time.perf_counter() - self._reported >= REPORT_SECONDS:
            self.loss, self._reported = self._mean() if self._losses else self.loss, time.perf_counter()
            self.advance(done, f"loss {self.loss:.3f}")

    def advance(self, done: int, detail: str = "") -> None:
        batch = self._recipe.batch_size
        self._reporter.advance("Training", done * batch, self._recipe.steps * batch, detail)

    def record(self, step: int, metric: str, value: float) -> None:
        self.points.append((step, metric, value))
        if self._board:
            self._writer = self._writer or tensorboard_writer()(self._board, purge_step=step, flush_secs=10)
            self._writer.add_scalar(metric, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points, "losses": self._losses, "times": (self.loss, self.seconds, self.waited)}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.points, self._losses = state["points"], [loss.to(device) for loss in state["losses"]]
        self.loss, self.seconds, self.waited = state["times"]

    def _mean(self) -> float:
        return torch.stack(self._losses).mean().item()
