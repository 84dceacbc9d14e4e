"""Decoded images that are kept for work that reads them many times: on the device, or as crops in the store."""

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
from nslabels.vision.hardware import hardware
from nslabels.vision.loader import Batch, Loader, in_parallel
from nslabels.vision.preprocessing import Preprocessing
from nslabels.vision.sample import checked_loader

CACHE_BYTES = 3 << 30  # on a GPU, a quarter of its free memory
_MAX_EXPECTED = 1 << 24  # images: more would never fit
_BATCH_BYTES = 16 << 20
_COMMIT_BYTES = 512 << 20


class ImageCache:
    """A `Loader` that decodes each of `ids`, which are sorted, only once."""

    def __init__(self, loader: Loader, ids: Ids) -> None:
        self.ids = ids
        self._loader = loader
        self._pixels = torch.empty(len(ids), *loader.preprocessing.size, 3, dtype=torch.uint8, device=loader.device)
        self._filled = np.zeros(len(ids), bool)
        self._failed: dict[int, Failure] = {}

    @property
    def nbytes(self) -> int:
        return self._pixels.nbytes

    def lacks(self, ids: Ids) -> Ids:
        """Return those of `ids` that are not decoded yet."""
        return ids[~self._filled[np.searchsorted(self.ids, ids)]]

    def failures(self, ids: Ids) -> list[Failure]:
        return [self._failed[image] for image in ids[np.isin(ids, list(self._failed))]]

    def load(self, ids: Ids) -> Batch:
        device = self._pixels.device
        if len(new := distinct(self.lacks(ids))):
            batch = self._loader.load(new)
            slots = np.searchsorted(self.ids, new)
            self._pixels[to_device(slots, device)] = batch.claim().permute(0, 2, 3, 1)
            self._failed |= {failure.id or 0: failure for failure in batch.failures}
            self._filled[slots] = True
        pixels = self._pixels.index_select(0, to_device(np.searchsorted(self.ids, ids), device))
        return Batch(ids, pixels.permute(0, 3, 1, 2), ~np.isin(ids, list(self._failed)), self.failures(ids))


class ImageCaches:
    """Keeps the two newest caches: a student's for training and its one for labelling, which is often the same.

    Room is made for the `expected` ids at once, so that one cache serves every manifest of a run.
    """

    def __init__(self, expected: Ids | None = None) -> None:
        self._expected = np.empty(0, np.int64) if expected is None or len(expected) > _MAX_EXPECTED else expected
        self._caches: dict[object, ImageCache] = {}

    def hold(self, loader: Loader, ids: Ids) -> ImageCache | None:
        """Return a cache with room for `ids`, or None if they don't fit."""
        key = loader.preprocessing.geometry, loader.paths  # pixels from a path that one check passed may fail another
        cache = self._caches.pop(key, None)
        self._caches = dict(list(self._caches.items())[-1:])
        if cache is None or not np.isin(ids, cache.ids).all():
            free = hardware(loader.device).free_memory()
            room = (CACHE_BYTES if free is None else free // 4) - sum(other.nbytes for other in self._caches.values())
            fitting = room // (3 * math.prod(loader.preprocessing.size))
            if len(ids) > fitting:
                return None
            with_expected = distinct(np.concatenate([ids, self._expected[: fitting + 1]]))
            cache = ImageCache(loader, with_expected if len(with_expected) <= fitting else distinct(ids))
        self._caches[key] = cache
        return cache


def store_crops(images: Images, view: Preprocessing, reporter: Reporter) -> None:
    """Store the pool's and val's crops that are missing. A file that can't be read is left for labelling to report.

    They are decoded on the host, since they serve later models, which no check has seen.
    """
    uri = crops.uri(images.store, view.geometry)
    ids = images.ids(TO_LABEL)
    if (stored := tables.find(uri)) is not None:
        ids = ids[tables.ById(stored).positions(ids) < 0]
    if not len(ids):
        return
    size = 3 * math.prod(view.size)
    reporter.note(f"Keeping {len(ids):,} crops, {len(ids) * size / 1e9:,.2f} GB. `nslabels gc --crops` removes them.")
    loader = checked_loader(ImageReader(images), view, torch.device("cpu"), ids, reporter)
    step = max(1, min(256, _BATCH_BYTES // size))
    done = 0

    def crop(start: int) -> pa.RecordBatch:
        batch = loader.load(ids[start : start + step])
        return crops.record_batch(batch.ids[batch.usable], batch.usable_pixels.permute(0, 2, 3, 1).numpy())

    def count_bytes(batch: pa.RecordBatch) -> int:
        nonlocal done
        done = min(done + step, len(ids))
        reporter.advance("Cropping", done, len(ids))
        return len(batch) * size

    with closing(in_parallel(crop, range(0, len(ids), step))) as batches:
        for rows in filter(len, map(pa.Table.from_batches, grouped(batches, count_bytes, _COMMIT_BYTES))):
            crops.append(uri, rows)
