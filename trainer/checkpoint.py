"""What a training records as it goes: its metrics, and the checkpoint from which the same command carries on."""

import io
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nslabels import fs
from nslabels.errors import NslabelsError
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.records import key_of
from nslabels.trainer.config import TrainConfig
from nslabels.trainer.loop import lr_schedule
from nslabels.vision.distributed import Ranks

CHECKPOINT_SECONDS = 60.0
REPORT_SECONDS = 0.5
MAX_OVERHEAD = 0.03  # the share of the time that checkpoints may take
_CURVE_POINTS = 100


class Checkpoint:
    """One command's folder in the store. It is also a model in timm's format, so `--init` can start from it."""

    def __init__(self, store: Store, command: object) -> None:
        self.folder = f"{store.path}/checkpoints/{key_of(command)}"
        self.step = 0  # of the state that is stored
        self._path = f"{self.folder}/run/state.pt"
        self._due = time.monotonic() + CHECKPOINT_SECONDS

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def load(self) -> dict[str, Any] | None:
        if not fs.is_file(self._path):
            return None
        state: dict[str, Any] = torch.load(io.BytesIO(fs.read(self._path)), "cpu", weights_only=True)
        self.step = state["step"]
        return state

    def save(self, state: dict[str, Any], model_files: dict[str, bytes]) -> None:
        started = time.monotonic()
        buffer = io.BytesIO()
        torch.save(state, buffer)
        for name, data in model_files.items():
            fs.write(f"{self.folder}/{name}", data)
        fs.write(self._path, buffer.getbuffer())
        self.step = state["step"]
        took = time.monotonic() - started
        self._due = time.monotonic() + (CHECKPOINT_SECONDS and max(CHECKPOINT_SECONDS, took / MAX_OVERHEAD))

    def discard(self) -> None:
        fs.remove(self.folder)


@dataclass
class History:
    """What a training has done so far. It is saved with each checkpoint."""

    points: list[tuple[int, str, float]] = field(default_factory=list)  # step, metric, value
    losses: list[Tensor] = field(default_factory=list)  # since the last point
    loss: float = math.nan  # a recent mean, which is not finite if training has diverged
    seconds: float = 0.0
    seconds_waited: float = 0.0  # for data
    manifests: list[int] = field(default_factory=list)
    segment_end: int = 0  # the step up to which the last of those manifests serves


class MetricsLogger:
    """Reports progress, and adds to the loss curve. It reads the loss only now and then, since that waits for a GPU."""

    def __init__(self, history: History, config: TrainConfig, ranks: Ranks, reporter: Reporter) -> None:
        self.history = history
        self._config = config
        self._ranks = ranks
        self._reporter = reporter
        self._reported = 0.0
        self._writer: Any = None

    def log_step(self, step: int, loss: Tensor) -> None:
        config = self._config
        history = self.history
        history.losses.append(loss)
        if step == config.steps or step % math.ceil(config.steps / _CURVE_POINTS) == 0:
            history.loss = sum(self._ranks.all_gather(self._mean_loss)) / self._ranks.size
            history.losses = []
            self.log(step, "loss", history.loss)
            self.log(step, "lr", config.lr * lr_schedule(step - 1, config.steps))
        if step == config.steps or time.perf_counter() - self._reported >= REPORT_SECONDS:
            history.loss = self._mean_loss() if history.losses else history.loss
            self._reported = time.perf_counter()
            self.report(step, f"loss {history.loss:.3f}")

    def report(self, step: int, detail: str = "") -> None:
        batch_size = self._config.batch_size
        self._reporter.advance("Training", step * batch_size, self._config.steps * batch_size, detail)

    def log(self, step: int, metric: str, value: float) -> None:
        self.history.points.append((step, metric, value))
        if self._config.tensorboard and self._ranks.is_rank0:
            self._writer = self._writer or summary_writer()(self._config.tensorboard, purge_step=step, flush_secs=10)
            self._writer.add_scalar(metric, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _mean_loss(self) -> float:
        return torch.stack(self.history.losses).mean().item()


def summary_writer() -> Any:
    """Return TensorBoard's writer class."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise NslabelsError("--tensorboard needs the extra of that name: run `pip install tensorboard`.") from None
    return SummaryWriter
