"""Running a classifier over stored images, clean and as fast as the device allows."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from nslabels.errors import NslabelsError, require
from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.labels import SoftLabels
from nslabels.store.reader import Reader
from nslabels.store.tables import Ids
from nslabels.vision.backend import Compiled, Forward, WithFeatures, count_flops, serving_network, worth_compiling
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import autocast, configure_backend
from nslabels.vision.loader import Batch, Loader, as_a_worker, in_parallel
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import luma

# No batch spans two blocks of ids, so an image's batch does not depend on where a job began.
BLOCK = 4096
# Pixels in a batch. On a CPU the activations should stay in cache.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
_NEVER_COMPILE_BELOW = 500  # images
_PATTERN_SIDE = 32


@dataclass(frozen=True)
class Prediction:
    """One batch. The tensors are on the device, have a unit vector for each label, and are empty unless asked for."""

    labels: SoftLabels
    failures: list[Failure]
    features: torch.Tensor
    middle: torch.Tensor
    patterns: torch.Tensor  # a grey thumbnail less its mean: the product of two is their correlation


class _Started(NamedTuple):
    batch: Batch
    pixels: torch.Tensor
    outputs: torch.Tensor
    summary: torch.Tensor  # on the CPU, once it is `ready`
    ready: Any


class Predictor:
    """A classifier made ready for one device."""

    def __init__(
        self,
        classifier: Classifier,
        device: torch.device,
        precision: str,
        reporter: Reporter,
        *,
        batch_size: int | None = None,
        compile: bool | None = None,
        features: bool = False,
        caches: ImageCaches | None = None,
    ) -> None:
        """With a `caches` it is one of a series, which share their decoded images and compiled code."""
        require(batch_size is None or batch_size > 0, "The batch size must be 1 or more.")
        self.classifier, self.device, self.precision, self.features = classifier, device, precision, features
        fitting = _BATCH_PIXELS[device.type] / math.prod(classifier.preprocessing.size)
        self.batch_size = batch_size or min(2 ** max(0, int(math.log2(fitting))), 128 if device.type == "cpu" else 2048)
        self._at_once = self.batch_size  # lower once the device has run out of memory
        self._compile, self._caches, self._reporter = compile, caches, reporter
        self._width = WithFeatures(classifier.network).width if features else 0
        configure_backend(device)
        self._fast: Forward = self.exact if precision == "fp32" else self._prepared(precision)

    @cached_property
    def exact(self) -> nn.Module:
        """From pixels on the 0 to 255 scale to logits, eagerly and in fp32."""
        return self._prepared("fp32")

    def expect(self, count: int) -> None:
        """Compile the model, if that many images repay it."""
        if isinstance(self._fast, nn.Module) and self._should_compile(count):
            self._fast = Compiled(self._fast, self._reporter, frozen=self._caches is None, graphs=True)

    def edges(self, ids: Ids) -> Ids:
        """Where in `ids`, which are sorted, each batch starts and the last one ends."""
        blocks = np.searchsorted(ids, np.arange(0, ids.max(initial=0) + BLOCK + 1, BLOCK))
        return np.concatenate([*(np.arange(a, b, self.batch_size) for a, b in pairwise(blocks)), [len(ids)]])

    def predict(self, files: Reader, ids: Ids, top_k: int) -> Generator[Prediction, None, None]:
        """Labels for `ids`, which are sorted, batch by batch. Each id ends in a label or a failure."""
        self.expect(len(ids))
        loader = Loader(files, self.classifier.preprocessing, self.device)
        load = ((self._caches and self._caches.hold(loader, ids)) or loader).load
        batches = (ids[start:end] for start, end in pairwise(self.edges(ids)))
        if self.device.type != "cpu":
            with closing(in_parallel(load, batches)) as loaded:
                # The device has the next batch to work on while this one's labels are stored.
                started = (self._start(batch, top_k) for batch in loaded)
                yield from (self._finish(this, top_k) for this, _ in pairwise(chain(started, [None])) if this)
            return

        # On a CPU, threads that each decode and run their own small batch beat all cores on one large batch.
        def label(some: Ids) -> Prediction:
            return self._label(load(some), top_k)

        if isinstance(self._fast, Compiled):  # torch 2.11 can crash once a thread that has compiled has ended
            yield from (as_a_worker(label, some) for some in islice(batches, 1))
        yield from in_parallel(label, batches)

    def classify(self, pixels: torch.Tensor) -> NDArray[np.int64]:
        """The top class of images that are already at the model's size, on the 0 to 255 scale."""
        parts = pixels.to(self.device).split(self.batch_size)
        run = in_parallel if pixels.is_cpu and self.device.type == "cpu" else map
        said = run(lambda some: self._label(Batch.of(some), 1).labels.top_ids[:, 0], parts)
        return np.concatenate(list(said)).astype(np.int64)

    def _should_compile(self, count: int) -> bool:
        if self._compile is not None or count < _NEVER_COMPILE_BELOW:
            return bool(self._compile)
        flops = count_flops(self.classifier.network, self.classifier.preprocessing.input_size)
        return worth_compiling(self.device, self.precision, flops * count, training=False)

    def _prepared(self, precision: str) -> nn.Module:
        return serving_network(self.classifier, self.device, precision, features=self.features)

    def _label(self, batch: Batch, top_k: int) -> Prediction:
        return self._finish(self._start(batch, top_k), top_k)

    @torch.no_grad()
    def _start(self, batch: Batch, top_k: int) -> _Started:
        """Queue a batch's work on the device, without waiting for it."""
        pixels = batch.claim().to(self.device)
        outputs = self._logits(pixels)
        summary = self._summary(outputs, top_k).to("cpu", non_blocking=pixels.is_cuda)
        ready = torch.cuda.current_stream(self.device).record_event() if pixels.is_cuda else None
        return _Started(batch, pixels, outputs, summary, ready)

    def _summary(self, outputs: torch.Tensor, top_k: int) -> torch.Tensor:
        """In one tensor, for one copy: 1 if the outputs are finite, margin, entropy, top probabilities, top ids."""
        probs = outputs[:, : len(self.classifier.classes)].softmax(1)
        top = probs.topk(max(top_k, 2))
        figures = outputs.isfinite().all(1), top.values[:, 0] - top.values[:, 1], torch.special.entr(probs).sum(1)
        return torch.column_stack([*figures, top.values[:, :top_k], top.indices[:, :top_k]])

    @torch.no_grad()
    def _finish(self, started: _Started, top_k: int) -> Prediction:
        batch, pixels, logits, summary, ready = started
        if ready:
            ready.synchronize()
        if not (finite := summary[:, 0].bool()).all() and self.precision != "fp32":  # an overflow, perhaps
            logits[~finite] = self.exact(pixels[~finite])
            summary = self._summary(logits, top_k).cpu()
        if broken := batch.ids[batch.usable & (summary.numpy()[:, 0] == 0)].tolist():
            raise NslabelsError(
                f"{self.classifier.name} gives NaN or infinite outputs, even in fp32, for the image with id "
                f"{broken[0]}. Its weights are damaged or its training diverged: use another model."
            )
        _, margin, entropy, top_probs, top_ids = np.hsplit(summary.numpy()[batch.usable], [1, 2, 3, 3 + top_k])
        labels = SoftLabels(batch.ids[batch.usable], top_ids.astype(np.int32), top_probs, margin[:, 0], entropy[:, 0])
        if not self.features:
            return Prediction(labels, batch.failures, *[torch.empty(0)] * 3)
        classes = len(self.classifier.classes)
        grey = functional.interpolate(luma(pixels), _PATTERN_SIDE, mode="bilinear", antialias=True).flatten(1)
        # A nearly blank image has no pattern to speak of, and gets a short vector that matches nothing.
        patterns = functional.normalize(grey - grey.mean(1, keepdim=True), eps=2.0 * _PATTERN_SIDE)
        features, middle = map(functional.normalize, logits.tensor_split([classes, classes + self._width], 1)[1:])
        usable = torch.from_numpy(batch.usable)
        return Prediction(labels, batch.failures, features[usable], middle[usable], patterns[usable])

    def _logits(self, pixels: torch.Tensor) -> torch.Tensor:
        while True:
            size = self._at_once
            with suppress(torch.OutOfMemoryError):  # leaving the handler frees what the attempt held
                return torch.cat([self._forward(some, size) for some in pixels.split(size)])
            require(size > 1, f"{self.device} has no room for {self.classifier.name} and even one image. Free some.")
            self._at_once = size // 2
            self._reporter.note(f"{self.device} ran out of memory, so the batch is now {self._at_once:,}.")

    def _forward(self, pixels: torch.Tensor, size: int) -> torch.Tensor:
        count = len(pixels)
        if isinstance(self._fast, Compiled) and count < size:  # a new shape would compile again
            padding = pixels.new_zeros(size - count, *pixels.shape[1:])
            pixels = torch.cat([pixels, padding]).contiguous(memory_format=torch.channels_last)
        with autocast(self.device, self.precision):
            return self._fast(pixels)[:count].to(torch.float32, copy=True)  # a graph reuses its output
