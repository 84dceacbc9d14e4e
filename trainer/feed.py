"""Batches for the step loop: decoded once and held on the device if they fit, else decoded ahead on threads."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nslabels.progress import Reporter
from nslabels.store import failures
from nslabels.store.failures import Failure
from nslabels.store.tables import Ids
from nslabels.trainer.lessons import Lessons
from nslabels.trainer.sampler import Sampler
from nslabels.vision.cache import ImageCache, ImageCaches
from nslabels.vision.device import to_device
from nslabels.vision.distributed import Ranks
from nslabels.vision.loader import Batch, Loader, in_parallel

_DECODED_AT_ONCE = 256
_MAX_UNREADABLE = 0.5

Tensors = tuple[Tensor, Tensor, Tensor]  # uint8 canvases (n, 3, h, w), targets (n, classes), weights (n,)


@dataclass(frozen=True)
class Part:
    """One kind of lesson, and how many of them each batch has."""

    lessons: Lessons
    count: int


class Feed:
    """Both ways give the same batches. An image that can't be read has weight 0, and is in `failed`."""

    def __init__(self, loader: Loader, parts: list[Part], device: torch.device, seed: int) -> None:
        self._loader, self._parts, self._device = loader, parts, device
        self._samplers = [Sampler(part.lessons.ends, [seed, index]) for index, part in enumerate(parts)]
        self._starts = np.cumsum([0, *(len(part.lessons.ids) for part in parts)])
        self._held: ImageCache | None = None
        self._tried, self._missed = np.zeros((2, len(parts)), np.int64)
        self.failed: set[Failure] = set()
        self.waited = 0.0  # seconds

    def hold(self, caches: ImageCaches, reporter: Reporter) -> None:
        """Decode every image now, if they fit."""
        ids = np.concatenate([part.lessons.ids for part in self._parts])
        self._held = held = caches.hold(self._loader, ids)
        if held is None:
            return
        new = np.sort(held.lacks(ids))
        chunks = (new[start : start + _DECODED_AT_ONCE] for start in range(0, len(new), _DECODED_AT_ONCE))
        with closing(in_parallel(held.load, chunks)) as decoded:
            for number, batch in enumerate(decoded):
                reporter.advance("Decoding", number * _DECODED_AT_ONCE + len(batch.ids), len(new))
        for part in self._parts:
            self.failed.update(missed := held.failures(part.lessons.ids))
            if len(missed) > _MAX_UNREADABLE * len(part.lessons.ids):
                raise failures.lost(self.failed)

    def batches(self, steps: range, ranks: Ranks) -> Generator[Tensors, None, None]:
        """This rank's share of each step's batch."""
        mine = ranks.shard_mask(sum(part.count for part in self._parts))
        draws = (self._draw(step)[mine] for step in steps)
        fetched = (self._fetch(rows) for rows in draws) if self._held else in_parallel(self._fetch, draws)
        with closing(fetched):
            asked = time.perf_counter()
            for result in fetched:
                tensors = self._receive(*result)
                self.waited += time.perf_counter() - asked
                yield tensors
                self._require_readable(100)
                asked = time.perf_counter()
        self._require_readable(0)

    def _draw(self, step: int) -> Ids:
        """A step's rows, numbered through all the parts."""
        drawn = zip(self._parts, self._samplers, self._starts, strict=False)
        return np.concatenate([start + sampler.rows(step, part.count) for part, sampler, start in drawn])

    def _fetch(self, rows: Ids) -> tuple[Ids, Batch, np.ndarray, np.ndarray]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        pieces = [(self._parts[i].lessons, rows[owners == i] - self._starts[i]) for i in np.unique(owners)]
        batch = (self._held or self._loader).load(np.concatenate([lessons.ids[some] for lessons, some in pieces]))
        targets = np.concatenate([lessons.targets(some) for lessons, some in pieces])
        weights = np.concatenate([lessons.weights[some] for lessons, some in pieces])
        return owners, batch, targets, weights * batch.usable

    def _receive(self, owners: Ids, batch: Batch, targets: np.ndarray, weights: np.ndarray) -> Tensors:
        self.failed.update(batch.failures)
        self._tried += np.bincount(owners, minlength=len(self._parts))
        self._missed += np.bincount(owners[~batch.usable], minlength=len(self._parts))
        return batch.claim().to(self._device), to_device(targets, self._device), to_device(weights, self._device)

    def _require_readable(self, slack: int) -> None:
        """A few bad files are recorded. Most of a part missing means a lost folder, and a model not worth having."""
        if not self._held and (self._missed > _MAX_UNREADABLE * self._tried + slack).any():
            raise failures.lost(self.failed)
