"""Batches for the step loop: decoded once and held on the device if they fit, else decoded ahead on threads."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nslabels.progress import Reporter
from nslabels.store import failures
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.tables import Ids
from nslabels.trainer.lessons import Lessons
from nslabels.trainer.sampler import Sampler
from nslabels.vision.hardware import send
from nslabels.vision.loading import Batch, Loader, in_parallel
from nslabels.vision.preprocessing import Preprocessing

HELD_BYTES = 3 << 30  # on a GPU, a quarter of its memory
_DECODED_AT_ONCE = 256
_MOST_UNREADABLE = 0.5

Tensors = tuple[Tensor, Tensor, Tensor]  # uint8 canvases (n, 3, h, w), targets (n, classes), weights (n,)


@dataclass(frozen=True)
class Part:
    """One kind of lesson, and how many of them each batch has."""

    lessons: Lessons
    count: int


class Feed:
    """Both ways give the same batches. An image that can't be read has weight 0, and is in `failed`."""

    def __init__(
        self, images: Images, parts: list[Part], canvas: Preprocessing, device: torch.device, seed: int
    ) -> None:
        self._parts, self._device, self._size = parts, device, canvas.size
        self._loader = Loader(images, canvas, device)
        self._samplers = [Sampler(part.lessons.repeats, [seed, index]) for index, part in enumerate(parts)]
        self._starts = np.cumsum([0, *(len(part.lessons.ids) for part in parts)])
        self._held: Tensors | None = None
        self._tried, self._missed = np.zeros((2, len(parts)), np.int64)
        self.failed: set[Failure] = set()

    def hold(self, steps: int, classes: int, reporter: Reporter) -> None:
        """Decode every image now, if they fit and that is less work than decoding each time."""
        total, device = int(self._starts[-1]), self._device
        room = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else HELD_BYTES
        if total * (3 * math.prod(self._size) + 4 * classes) > room or total > steps * sum(
            p.count for p in self._parts
        ):
            return
        canvases = torch.empty(total, *self._size, 3, dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
        held = canvases, torch.empty(total, classes, device=device), torch.empty(total, device=device)
        chunks = np.array_split(np.arange(total), math.ceil(total / _DECODED_AT_ONCE))
        reporter.advance("Decoding", 0, total)
        with closing(in_parallel(self._fetch, chunks)) as fetched:
            for rows, result in zip(chunks, fetched, strict=True):
                for whole, some in zip(held, self._receive(*result), strict=True):
                    whole[rows[0] : rows[-1] + 1] = some
                reporter.advance("Decoding", int(rows[-1]) + 1, total)
        self._require_readable(0)
        self._held = held

    def batches(self, steps: range) -> Generator[Tensors, None, None]:
        draws = map(self._draw, steps)
        if self._held is not None:
            canvases, targets, weights = self._held
            for rows in (send(draw, self._device) for draw in draws):
                yield canvases[rows], targets[rows], weights[rows]
            return
        with closing(in_parallel(self._fetch, draws)) as fetched:
            for result in fetched:
                yield self._receive(*result)
                self._require_readable(100)
        self._require_readable(0)

    def _draw(self, step: int) -> Ids:
        """A step's rows, numbered through all the parts."""
        drawn = zip(self._parts, self._samplers, self._starts, strict=False)
        return np.concatenate([start + sampler.rows(step, part.count) for part, sampler, start in drawn])

    def _fetch(self, rows: Ids) -> tuple[Ids, Batch, np.ndarray, np.ndarray]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        pieces = [(self._parts[i].lessons, rows[owners == i] - self._starts[i]) for i in np.unique(owners)]
        batch = self._loader.load(np.concatenate([lessons.ids[some] for lessons, some in pieces]))
        targets = np.concatenate([lessons.targets(some) for lessons, some in pieces])
        weights = np.concatenate([lessons.weights[some] for lessons, some in pieces])
        return owners, batch, targets, weights * batch.usable

    def _receive(self, owners: Ids, batch: Batch, targets: np.ndarray, weights: np.ndarray) -> Tensors:
        self.failed.update(batch.failures)
        np.add.at(self._tried, owners, 1)
        np.add.at(self._missed, owners, ~batch.usable)
        return batch.claim().to(self._device), send(targets, self._device), send(weights, self._device)

    def _require_readable(self, slack: int) -> None:
        """A few bad files are recorded. Most of a part missing means a lost folder, and a model not worth having."""
        if (self._missed > _MOST_UNREADABLE * self._tried + slack).any():
            raise failures.lost(self.failed)
