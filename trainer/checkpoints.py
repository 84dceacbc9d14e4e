"""A training's last good state, so that the same command carries on from it."""

import io
import json
import time
from typing import Any

import torch
import xxhash

from nslabels import fs
from nslabels.store import Store

SECONDS = 60.0
MAX_OVERHEAD = 0.03


def key_of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


class Checkpoints:
    """One command's folder in the store. It is also a model in timm's format, so `--init` can start from it."""

    def __init__(self, store: Store, command: object) -> None:
        self.folder = f"{store.path}/checkpoints/{key_of(command)}"
        self._state = f"{self.folder}/run/state.pt"
        self._due = time.monotonic() + SECONDS
        self.step = 0  # of the state that is stored

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def load(self) -> dict[str, Any] | None:
        if not fs.is_file(self._state):
            return None
        state: dict[str, Any] = torch.load(io.BytesIO(fs.read(self._state)), "cpu", weights_only=True)
        self.step = state["step"]
        return state

    def save(self, state: dict[str, Any], model_files: dict[str, bytes]) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        torch.save(state, buffer)
        for name, data in model_files.items():
            fs.write(f"{self.folder}/{name}", data)
        fs.write(self._state, buffer.getbuffer())
        self.step, now = state["step"], time.monotonic()
        self._due = now + (SECONDS and max(SECONDS, (now - started) / MAX_OVERHEAD))

    def discard(self) -> None:
        fs.remove(self.folder)
