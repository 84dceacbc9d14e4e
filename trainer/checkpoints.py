"""A training run's last good state, so that the same command carries on from it."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from torch import nn

from nslabels.store import Store

SECONDS = 60.0
_MOST_OVERHEAD = 0.03


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoints:
    """One run's folder in the store. It is also a model in timm's format, so `--init` can start from it.

    `job` is all that decides the run's result: another job has another folder.
    """

    def __init__(self, store: Store, job: Any, write_model: Callable[[nn.Module, Path], None]) -> None:
        self.folder = store.path / "checkpoints" / xxhash.xxh3_64_hexdigest(json.dumps(job, sort_keys=True).encode())
        self._state, self._write_model = self.folder / "run" / "state.pt", write_model
        self._due = time.monotonic() + SECONDS
        self.step = 0  # of the state that is on disk

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def restore(self, parts: dict[str, Stateful]) -> int:
        """Load the saved state, if there is one, and return how many steps it has behind it."""
        if self._state.exists():
            state = torch.load(self._state, map_location="cpu", weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(state[name])
            self.step = state["step"]
        return self.step

    def save(self, step: int, parts: dict[str, Stateful], model: nn.Module) -> None:
        started, draft = time.monotonic(), self._state.with_name("draft")
        draft.mkdir(parents=True, exist_ok=True)
        self._write_model(model, draft)
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft / "state.pt")
        for file in draft.iterdir():
            file.replace(self._state if file.name == "state.pt" else self.folder / file.name)
        self.step, now = step, time.monotonic()
        self._due = now + (SECONDS and max(SECONDS, (now - started) / _MOST_OVERHEAD))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
