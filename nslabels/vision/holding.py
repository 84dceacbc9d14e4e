"""Decoded images kept on the device, for work that reads them many times."""

import math

import numpy as np
import torch

from nslabels.store.failures import Failure
from nslabels.store.tables import Ids, distinct
from nslabels.vision.hardware import send
from nslabels.vision.loading import Batch, Loader

HELD_BYTES = 3 << 30  # on a GPU, a quarter of its free memory
_MOST_EXPECTED = 1 << 24  # images: more would never fit


class Held:
    """A `Loader` that decodes each of `ids`, which are sorted, only once."""

    def __init__(self, loader: Loader, ids: Ids) -> None:
        self._loader, self.ids = loader, ids
        size = loader.preprocessing.size
        self._pixels = torch.empty(len(ids), *size, 3, dtype=torch.uint8, device=loader.device)
        self._filled = np.zeros(len(ids), bool)
        self._failed: dict[int, Failure] = {}

    @property
    def nbytes(self) -> int:
        return self._pixels.nbytes

    def lacks(self, ids: Ids) -> Ids:
        return ids[~self._filled[np.searchsorted(self.ids, ids)]]

    def failures(self, ids: Ids) -> list[Failure]:
        return [self._failed[image] for image in ids[np.isin(ids, list(self._failed))]]

    def load(self, ids: Ids) -> Batch:
        if len(new := distinct(self.lacks(ids))):
            batch, slots = self._loader.load(new), np.searchsorted(self.ids, new)
            self._pixels[send(slots, self._pixels.device)] = batch.claim().permute(0, 2, 3, 1)
            self._failed |= {failure.id or 0: failure for failure in batch.failures}
            self._filled[slots] = True
        pixels = self._pixels.index_select(0, send(np.searchsorted(self.ids, ids), self._pixels.device))
        return Batch(ids, pixels.permute(0, 3, 1, 2), ~np.isin(ids, list(self._failed)), self.failures(ids))


class Holder:
    """Keeps the two newest sets of held images: a student's, and its view for labelling, which is often the same.

    Room is made for the `expected` ids at once, so that one set serves every manifest of a run.
    """

    def __init__(self, expected: Ids | None = None) -> None:
        self._expected = np.empty(0, np.int64) if expected is None or len(expected) > _MOST_EXPECTED else expected
        self._sets: dict[object, Held] = {}

    def hold(self, loader: Loader, ids: Ids) -> Held | None:
        """None if they don't fit."""
        view, device = loader.preprocessing, loader.device
        held = self._sets.pop(view.geometry, None)
        self._sets = dict(list(self._sets.items())[-1:])
        if held is None or not np.isin(ids, held.ids).all():
            room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else HELD_BYTES
            most = (room - sum(other.nbytes for other in self._sets.values())) // (3 * math.prod(view.size))
            if len(ids) > most:
                return None
            roomy = distinct(np.concatenate([ids, self._expected[: most + 1]]))
            held = Held(loader, roomy if len(roomy) <= most else distinct(ids))
        self._sets[view.geometry] = held
        return held
