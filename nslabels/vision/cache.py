"""Decoded images kept on the device, for work that reads them many times."""

import math
from contextlib import closing

import numpy as np
import pyarrow as pa
import torch

from nslabels.progress import Reporter
from nslabels.store import crops, tables
from nslabels.store.failures import Failure
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.reader import ImageReader
from nslabels.store.tables import Ids, distinct
from nslabels.threads import grouped
from nslabels.vision.device import to_device
from nslabels.vision.loader import Batch, Loader, in_parallel
from nslabels.vision.preprocessing import Preprocessing

CACHE_BYTES = 3 << 30  # on a GPU, a quarter of its free memory
_MAX_EXPECTED = 1 << 24  # images: more would never fit


class ImageCache:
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
            self._pixels[to_device(slots, self._pixels.device)] = batch.claim().permute(0, 2, 3, 1)
            self._failed |= {failure.id or 0: failure for failure in batch.failures}
            self._filled[slots] = True
        pixels = self._pixels.index_select(0, to_device(np.searchsorted(self.ids, ids), self._pixels.device))
        return Batch(ids, pixels.permute(0, 3, 1, 2), ~np.isin(ids, list(self._failed)), self.failures(ids))


class ImageCaches:
    """Keeps the two newest sets of held images: a student's, and its view for labelling, which is often the same.

    Room is made for the `expected` ids at once, so that one set serves every manifest of a run.
    """

    def __init__(self, expected: Ids | None = None) -> None:
        self._expected = np.empty(0, np.int64) if expected is None or len(expected) > _MAX_EXPECTED else expected
        self._sets: dict[object, ImageCache] = {}

    def hold(self, loader: Loader, ids: Ids) -> ImageCache | None:
        """None if they don't fit."""
        view, device = loader.preprocessing, loader.device
        held = self._sets.pop(view.geometry, None)
        self._sets = dict(list(self._sets.items())[-1:])
        if held is None or not np.isin(ids, held.ids).all():
            room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else CACHE_BYTES
            most = (room - sum(other.nbytes for other in self._sets.values())) // (3 * math.prod(view.size))
            if len(ids) > most:
                return None
            roomy = distinct(np.concatenate([ids, self._expected[: most + 1]]))
            held = ImageCache(loader, roomy if len(roomy) <= most else distinct(ids))
        self._sets[view.geometry] = held
        return held


_BATCH_BYTES, _COMMIT_BYTES = 16 << 20, 512 << 20


def keep_crops(images: Images, view: Preprocessing, device: torch.device, reporter: Reporter) -> None:
    """Store the pool's and val's crops that are missing. A file that can't be read is left for labelling to report."""
    uri, ids, size = crops.uri(images.store, view.geometry), images.ids(TO_LABEL), 3 * view.size[0] * view.size[1]
    if (stored := tables.find(uri)) is not None:
        ids = ids[tables.ById(stored).positions(ids) < 0]
    if not len(ids):
        return
    reporter.note(f"Keeping {len(ids):,} crops, {len(ids) * size / 1e9:,.2f} GB. `nslabels gc --crops` removes them.")
    loader, step, done = Loader(ImageReader(images), view, device), max(1, min(256, _BATCH_BYTES // size)), 0

    def cropped(start: int) -> pa.RecordBatch:
        batch = loader.load(ids[start : start + step])
        pixels = batch.usable_pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        buffers = [None, pa.py_buffer(np.arange(len(pixels) + 1) * size), pa.py_buffer(pixels)]
        rgb = pa.Array.from_buffers(pa.large_binary(), len(pixels), buffers)
        return pa.record_batch([batch.ids[batch.usable], rgb], schema=crops.SCHEMA)

    def counted(batch: pa.RecordBatch) -> int:
        nonlocal done
        done = min(done + step, len(ids))
        reporter.advance("Cropping", done, len(ids))
        return len(batch) * size

    with closing(in_parallel(cropped, range(0, len(ids), step))) as batches:
        for rows in filter(len, map(pa.Table.from_batches, grouped(batches, counted, _COMMIT_BYTES))):
            crops.append(uri, rows)
