"""The processes that share a job. Each runs the same code, and only the first, the lead, commits to the store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from nslabels.errors import NslabelsError, require
from nslabels.store import Store
from nslabels.vision.hardware import pick_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. Every rank must call the methods in the same order."""

    rank: int = 0
    size: int = 1
    local: int = 0  # its number on its own machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def alone(self) -> bool:
        return self.size == 1

    def device(self, name: str | None) -> torch.device:
        device = pick_device(name)
        if self.alone or device.type == "cpu":
            return device
        if device.type != "cuda" or ":" in str(name):
            raise NslabelsError("With several ranks, --device is cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        device = pick_device(f"cuda:{self.local}")
        torch.cuda.set_device(device)
        return device

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result, in order. An error for the user on one rank is raised on all."""
        if self.alone:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        mine: Result | Exception
        try:
            mine = work()
        except (NslabelsError, OSError) as error:
            mine = error
        distributed.all_gather_object(outcomes, mine)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise failure
        return outcomes

    def lead(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the lead alone, and give every rank its result."""
        return self._on(0, work)

    def in_turn(self, work: Callable[[], Result]) -> list[Result]:
        return [self._on(rank, work) for rank in range(self.size)]

    def require_same(self, what: str, value: object) -> None:
        values = self.each(lambda: value)
        require(values == values[:1] * self.size, f"The ranks differ in their {what}. Give all the same command.")

    def require_store(self, store: Store) -> None:
        if not self.alone:
            store.catalog.refresh()
            seen = set(self.each(lambda: store.exists and store.header.uuid))
            require(len(seen) == 1, "The ranks see different stores. Put one on a shared file system or on S3.")

    def share(self, count: int) -> slice:
        """This rank's consecutive part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def dealt(self, count: int) -> NDArray[np.bool_]:
        """Which of `count` things are this rank's, if they are dealt out in turn."""
        return np.asarray(np.arange(count) % self.size == self.rank)

    def _on(self, rank: int, work: Callable[[], Result]) -> Result:
        result: Any = self.each(work if rank == self.rank else lambda: None)[rank]
        return result  # type: ignore[no-any-return]


ALONE = Ranks()
