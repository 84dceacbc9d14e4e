"""The training data: which images teach what, the order in which they come, and their batches."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from nslabels.options.training import TrainOptions
from nslabels.progress import Reporter
from nslabels.store import Store, failures, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.labels import class_index_map
from nslabels.store.manifests import open_manifest
from nslabels.store.records import Manifest
from nslabels.store.tables import Ids
from nslabels.store.targets import Targets, one_hot
from nslabels.vision.cache import ImageCache, ImageCaches
from nslabels.vision.device import to_device
from nslabels.vision.distributed import Ranks
from nslabels.vision.loader import Batch, Loader, in_parallel

_MAX_CACHED_TARGETS = 1 << 24  # probabilities
_IMAGES_AT_ONCE = 256
_MAX_UNREADABLE = 0.5  # a few bad files are recorded, but more than this share means a lost folder
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the usual multiplier for hashing 64-bit integers

TrainBatch = tuple[Tensor, Tensor, Tensor]  # uint8 pre-crop images (n, 3, h, w), targets (n, classes), weights (n,)


@dataclass(frozen=True, kw_only=True)
class TrainSet:
    """Images to learn from, each with a target and a weight in the loss."""

    ids: Ids
    cumulative_repeats: Ids  # the running total of how often each comes up in one pass
    weights: NDArray[np.float32]
    targets: Callable[[Ids], NDArray[np.float32]]  # from rows of this set to (len(rows), classes)

    def digest(self) -> str:
        """Return a hash of the images and their top classes."""
        digest = xxhash.xxh3_64(self.ids.tobytes())
        for rows in np.array_split(np.arange(len(self.ids)), len(self.ids) // _IMAGES_AT_ONCE + 1):
            digest.update(self.targets(rows).argmax(1).tobytes())
        return digest.hexdigest()


def labeled_set(images: Images, classes: list[str], smoothing: float) -> TrainSet | None:
    """Return the images of `classes` that people have labelled, in the pool or not, if there are any."""
    rows = images.labeled()
    label_ids = class_index_map(rows["label"].to_pylist(), classes)
    ids = rows["id"].to_numpy()[label_ids >= 0]
    label_ids = label_ids[label_ids >= 0]
    if not len(ids):
        return None
    return TrainSet(
        ids=ids,
        cumulative_repeats=np.arange(len(ids)) + 1,
        weights=np.ones(len(ids), np.float32),
        targets=lambda rows: one_hot(label_ids[rows], len(classes), smoothing),
    )


def pseudo_labeled_set(store: Store, manifest: Manifest, options: TrainOptions) -> TrainSet:
    """Return a manifest's images. Their targets are kept in memory if they are few, and otherwise read as needed."""
    # Each column is made small before the next is read: 12 bytes an image in place of 20.
    table = open_manifest(store, manifest)
    (cumulative,) = tables.arrays(table, ["repeats"])
    cumulative = cumulative.cumsum(out=cumulative).astype(np.min_scalar_type(cumulative[-1]))
    (weights,) = tables.arrays(table, ["weight"])
    if weights.min() == weights.max():
        weights = np.broadcast_to(weights[0], len(weights))
    (ids,) = tables.arrays(table, ["id"])
    targets = Targets(
        store, manifest, hard=options.hard, temperature=options.temperature or 1, smoothing=options.smoothing
    )
    cached = targets(ids) if len(ids) * len(targets.classes) <= _MAX_CACHED_TARGETS else None
    return TrainSet(
        ids=ids,
        cumulative_repeats=cumulative,
        weights=weights,
        targets=lambda rows: targets(ids[rows]) if cached is None else cached[rows],
    )


def sample_rows(cumulative_repeats: Ids, seed: list[int], step: int, count: int) -> Ids:
    """Return the `count` rows that a step sees. Each pass has every row as often as it repeats, in a new order.

    The rows follow from the step's number alone, so resuming is exact, and the repeats are never expanded in memory.
    """
    total = int(cumulative_repeats[-1])
    passes, samples = np.divmod(np.arange(step * count, (step + 1) * count), total)
    for number in np.unique(passes):
        keys = np.random.SeedSequence([*seed, int(number)]).generate_state(6, np.uint64)
        samples[passes == number] = _permute(samples[passes == number], total, keys)
    # With two different types, NumPy would convert the whole array at every step.
    return np.searchsorted(cumulative_repeats, samples.astype(cumulative_repeats.dtype), side="right")


def _permute(numbers: Ids, total: int, keys: NDArray[np.generic]) -> Ids:
    """Shuffle numbers below `total` with no table: a Feistel network, applied again until the result is in range."""
    half_bits = np.uint64(max(2, (total.bit_length() + 1) // 2))
    values = numbers.astype(np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = np.divmod(values[outside], np.uint64(1) << half_bits)
        for key in keys:
            mixed = (right + key) * _GOLDEN_RATIO
            hashed = ((mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO) >> (np.uint64(64) - half_bits)
            left, right = right, left ^ hashed
        values[outside] = (left << half_bits) | right
        outside = values >= total
    return values.astype(np.int64)


class TrainLoader:
    """Makes batches that hold a fixed number of images from each of `sets`.

    The images are decoded ahead on threads or, after `cache`, come from the device's memory. The batches are the same
    either way. An image that can't be read has weight 0, and is listed in `failed`.
    """

    def __init__(self, loader: Loader, sets: list[tuple[TrainSet, int]], device: torch.device, seed: int) -> None:
        self._loader = loader
        self._sets = sets
        self._device = device
        self._seed = seed
        self._cache: ImageCache | None = None
        self.failed: set[Failure] = set()
        self.seconds_waited = 0.0

    def cache(self, caches: ImageCaches, reporter: Reporter) -> None:
        """Decode every image now, if they all fit in memory."""
        ids = np.concatenate([images.ids for images, _ in self._sets])
        self._cache = caches.hold(self._loader, ids)
        if self._cache is None:
            return
        new = np.sort(self._cache.lacks(ids))
        chunks = (new[start : start + _IMAGES_AT_ONCE] for start in range(0, len(new), _IMAGES_AT_ONCE))
        with closing(in_parallel(self._cache.load, chunks)) as decoded:
            for number, batch in enumerate(decoded):
                reporter.advance("Decoding", number * _IMAGES_AT_ONCE + len(batch.ids), len(new))
        for images, _ in self._sets:
            unreadable = self._cache.failures(images.ids)
            self.failed.update(unreadable)
            if len(unreadable) > _MAX_UNREADABLE * len(images.ids):
                raise failures.lost(self.failed)

    def batches(self, steps: range, ranks: Ranks) -> Generator[TrainBatch, None, None]:
        """Yield this rank's share of each step's batch."""
        set_of_row = np.repeat(np.arange(len(self._sets)), [count for _, count in self._sets])
        mine = ranks.shard_mask(len(set_of_row))
        tried = np.zeros(len(self._sets))
        unreadable = np.zeros(len(self._sets))

        def require_readable(allowance: int) -> None:
            if not self._cache and (unreadable > _MAX_UNREADABLE * tried + allowance).any():
                raise failures.lost(self.failed)

        def load(step: int) -> tuple[Batch, np.ndarray, np.ndarray]:
            return self._load(step, [mine[set_of_row == index] for index in range(len(self._sets))])

        with closing((load(step) for step in steps) if self._cache else in_parallel(load, steps)) as loaded:
            asked = time.perf_counter()
            for batch, targets, weights in loaded:
                self.failed.update(batch.failures)
                np.add.at(tried, set_of_row[mine], 1)
                np.add.at(unreadable, set_of_row[mine], ~batch.usable)
                pixels = batch.claim().to(self._device)
                self.seconds_waited += time.perf_counter() - asked
                yield pixels, to_device(targets, self._device), to_device(weights, self._device)
                require_readable(100)  # the first few batches are too small a sample
                asked = time.perf_counter()
        require_readable(0)

    def _load(self, step: int, masks: list[NDArray[np.bool_]]) -> tuple[Batch, np.ndarray, np.ndarray]:
        """Return a step's images, targets and weights. Each set's mask says which of its rows are this rank's."""
        drawn = [
            (images, sample_rows(images.cumulative_repeats, [self._seed, index], step, count)[masks[index]])
            for index, (images, count) in enumerate(self._sets)
            if masks[index].any()
        ]
        batch = (self._cache or self._loader).load(np.concatenate([images.ids[rows] for images, rows in drawn]))
        targets = np.concatenate([images.targets(rows) for images, rows in drawn])
        weights = np.concatenate([images.weights[rows] for images, rows in drawn])
        return batch, targets, weights * batch.usable
