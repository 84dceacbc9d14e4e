"""The inference pipeline: image ids are loaded in batches, run through a network, and come back as rows of floats."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from nslabels.errors import NslabelsError, require
from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.reader import Reader
from nslabels.store.tables import Ids
from nslabels.vision.backend import Compiled, Forward, count_flops, inference_copy, worth_compiling
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import autocast, configure_backend
from nslabels.vision.loader import Batch, Loader, as_a_worker, in_parallel
from nslabels.vision.preprocessing import Preprocessing, luma

# No batch spans two blocks of ids, so an image's batch does not depend on where a job began.
BLOCK = 4096
THUMBNAIL_SIDE = 32
# Pixels in a batch. On a CPU the activations should stay in cache.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
_NEVER_COMPILE_BELOW = 500  # images


@dataclass(frozen=True)
class Encoded:
    """One batch's results. Each id of the batch is in `ids` or in `failures`."""

    ids: Ids
    rows: NDArray[np.float32]  # (len(ids), the network's width)
    failures: list[Failure]
    thumbnails: NDArray[np.float32]  # (len(ids), THUMBNAIL_SIDE**2); no columns unless they were asked for


class _Queued(NamedTuple):
    """A batch whose work is queued on the device."""

    batch: Batch
    pixels: Tensor
    results: Tensor  # on the CPU, once `ready`
    ready: Any


class Encoder:
    """Runs a network that takes normalised pixels and gives one row of floats for each image.

    The network stays as it is: a copy of it runs. Modules in `head` stay in fp32, whatever the `precision`. Encoders
    with the same `caches` are a series, which share their decoded images and compiled code.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        device: torch.device,
        precision: str,
        reporter: Reporter,
        *,
        name: str,
        batch_size: int | None = None,
        compile: bool | None = None,
        thumbnails: bool = False,
        caches: ImageCaches | None = None,
        head: Iterable[nn.Module] = (),
    ) -> None:
        require(batch_size is None or batch_size > 0, "The batch size must be 1 or more.")
        self.name = name
        self.preprocessing = preprocessing
        self.device = device
        self.precision = precision
        fitting = _BATCH_PIXELS[device.type] / math.prod(preprocessing.size)
        self.batch_size = batch_size or min(2 ** max(0, int(math.log2(fitting))), 128 if device.type == "cpu" else 2048)
        self._network = network
        self._head = list(head)
        self._at_once = self.batch_size  # lower once the device has run out of memory
        self._compile = compile
        self._thumbnails = thumbnails
        self._caches = caches
        self._reporter = reporter
        configure_backend(device)
        self._fast: Forward = self.exact if precision == "fp32" else self._copy(precision)

    @cached_property
    def exact(self) -> nn.Module:
        """The network from pixels on the 0 to 255 scale to its outputs, eagerly and in fp32."""
        return self._copy("fp32")

    def prepare(self, files: Reader, ids: Ids, count: int | None = None) -> None:
        """Choose the fast paths for a job over `ids`, of which `count` are still to do (by default all).

        `encode` does this itself. Call it first where a job is many calls of `encode`, or records its `precision`.
        """
        self.expect(len(ids) if count is None else count)

    def expect(self, count: int) -> None:
        """Compile the model, if that many images repay it."""
        if isinstance(self._fast, nn.Module) and self._should_compile(count):
            self._fast = Compiled(self._fast, self._reporter, frozen=self._caches is None, graphs=True)

    def edges(self, ids: Ids) -> Ids:
        """Return where in `ids`, which are sorted, each batch starts and the last one ends."""
        blocks = np.searchsorted(ids, np.arange(0, ids.max(initial=0) + BLOCK + 1, BLOCK))
        return np.concatenate([*(np.arange(a, b, self.batch_size) for a, b in pairwise(blocks)), [len(ids)]])

    def encode(self, files: Reader, ids: Ids) -> Generator[Encoded, None, None]:
        """Yield the rows of `ids`, which are sorted, batch by batch and in order."""
        self.prepare(files, ids)
        loader = Loader(files, self.preprocessing, self.device)
        load = ((self._caches and self._caches.hold(loader, ids)) or loader).load
        batches = (ids[start:end] for start, end in pairwise(self.edges(ids)))
        if self.device.type != "cpu":
            with closing(in_parallel(load, batches)) as loaded:
                # The device has the next batch to work on while this one's results are stored.
                queued = (self._queue(batch) for batch in loaded)
                yield from (self._collect(this) for this, _ in pairwise(chain(queued, [None])) if this)
            return

        # On a CPU, threads that each decode and run their own small batch beat all cores on one large batch.
        def load_and_run(some: Ids) -> Encoded:
            return self._run(load(some))

        if isinstance(self._fast, Compiled):  # torch 2.11 can crash once a thread that has compiled has ended
            yield from (as_a_worker(load_and_run, some) for some in islice(batches, 1))
        yield from in_parallel(load_and_run, batches)

    def encode_pixels(self, pixels: Tensor) -> NDArray[np.float32]:
        """Return the rows of (n, 3, h, w) images that are already at the network's size, on the 0 to 255 scale."""
        parts = pixels.to(self.device).split(self.batch_size)
        run = in_parallel if self.device.type == "cpu" else map
        return np.concatenate(list(run(lambda some: self._run(Batch.of(some)).rows, parts)))

    def _reduce(self, outputs: Tensor) -> Tensor:
        """Return what is to leave the device of a batch's outputs."""
        return outputs

    def _should_compile(self, count: int) -> bool:
        if self._compile is not None or count < _NEVER_COMPILE_BELOW:
            return bool(self._compile)
        flops = count_flops(self._network, self.preprocessing.input_size)
        return worth_compiling(self.device, self.precision, flops * count, training=False)

    def _copy(self, precision: str) -> nn.Module:
        return inference_copy(self._network, self.preprocessing, self.device, precision, self._head)

    def _run(self, batch: Batch) -> Encoded:
        return self._collect(self._queue(batch))

    @torch.no_grad()
    def _queue(self, batch: Batch) -> _Queued:
        """Queue a batch's work on the device, without waiting for it."""
        pixels = batch.claim().to(self.device)
        results = self._results(pixels, self._outputs(pixels)).to("cpu", non_blocking=pixels.is_cuda)
        ready = torch.cuda.current_stream(self.device).record_event() if pixels.is_cuda else None
        return _Queued(batch, pixels, results, ready)

    def _results(self, pixels: Tensor, outputs: Tensor) -> Tensor:
        """Return one tensor, for one copy to the host: 1 where the outputs are finite, the thumbnails, the rows."""
        thumbnails = [grey_thumbnails(pixels)] if self._thumbnails else []
        return torch.column_stack([outputs.isfinite().all(1), *thumbnails, self._reduce(outputs)])

    @torch.no_grad()
    def _collect(self, queued: _Queued) -> Encoded:
        batch, pixels, results, ready = queued
        if ready:
            ready.synchronize()
        if not (finite := results[:, 0].bool()).all() and self.precision != "fp32":  # an overflow, perhaps
            results[~finite] = self._results(pixels[~finite], self.exact(pixels[~finite])).cpu()
        if broken := batch.ids[batch.usable & (results.numpy()[:, 0] == 0)].tolist():
            raise NslabelsError(
                f"{self.name} gives NaN or infinite outputs, even in fp32, for the image with id "
                f"{broken[0]}. Its weights are damaged or its training diverged: use another model."
            )
        rows_from = 1 + (THUMBNAIL_SIDE**2 if self._thumbnails else 0)
        values = results.numpy()
        thumbnails = values[batch.usable, 1:rows_from]
        return Encoded(batch.ids[batch.usable], values[batch.usable, rows_from:], batch.failures, thumbnails)

    def _outputs(self, pixels: Tensor) -> Tensor:
        while True:
            size = self._at_once
            with suppress(torch.OutOfMemoryError):  # leaving the handler frees what the attempt held
                return torch.cat([self._forward(some, size) for some in pixels.split(size)])
            require(size > 1, f"{self.device} has no room for {self.name} and even one image. Free some.")
            self._at_once = size // 2
            self._reporter.note(f"{self.device} ran out of memory, so the batch is now {self._at_once:,}.")

    def _forward(self, pixels: Tensor, size: int) -> Tensor:
        count = len(pixels)
        if isinstance(self._fast, Compiled) and count < size:  # a new shape would compile again
            padding = pixels.new_zeros(size - count, *pixels.shape[1:])
            pixels = torch.cat([pixels, padding]).contiguous(memory_format=torch.channels_last)
        with autocast(self.device, self.precision):
            return self._fast(pixels)[:count].to(torch.float32, copy=True)  # a graph reuses its output


def grey_thumbnails(pixels: Tensor) -> Tensor:
    """Return each image as a flat grey thumbnail less its mean, so that the dot product of two is their correlation."""
    grey = functional.interpolate(luma(pixels), THUMBNAIL_SIDE, mode="bilinear", antialias=True).flatten(1)
    # A nearly blank image has no pattern to speak of, and gets a short vector that matches nothing.
    return functional.normalize(grey - grey.mean(1, keepdim=True), eps=2.0 * THUMBNAIL_SIDE)
