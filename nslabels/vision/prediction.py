"""Running a classifier over stored images, clean and as fast as the device allows."""

import copy
import math
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from nslabels.errors import NslabelsError, require
from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.files import Reader
from nslabels.store.labels import SoftLabels
from nslabels.store.tables import Ids
from nslabels.vision.compiling import Compiled, Forward, count_flops, worth_compiling
from nslabels.vision.hardware import DTYPES, autocast, tune
from nslabels.vision.holding import Holder
from nslabels.vision.loading import Batch, Loader, in_parallel
from nslabels.vision.models import Classifier, has_batch_norm
from nslabels.vision.preprocessing import Normalize, luma

# No batch spans two blocks of ids, so an image's batch does not depend on where a job began.
BLOCK = 4096
# Pixels in a batch. On a CPU the activations should stay in cache.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
_NEVER_COMPILE_BELOW = 500  # images
_PATTERN_SIDE = 32
# How deep the middle features are. The last ones have learnt to put every image near some class, foreign or not.
_MIDDLE = 0.7


@dataclass(frozen=True)
class Prediction:
    """One batch. The tensors are on the device, have a unit vector for each label, and are empty unless asked for."""

    labels: SoftLabels
    failures: list[Failure]
    features: torch.Tensor
    middle: torch.Tensor
    patterns: torch.Tensor  # a grey thumbnail less its mean: the product of two is their correlation


class WithFeatures(nn.Module):
    """Gives one row for each image: its logits, the `width` features before them, and its pooled middle features."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.width = network, getattr(network, "head_hidden_size", None) or network.num_features
        levels = len(getattr(network, "feature_info", [])) if hasattr(network, "forward_intermediates") else 0
        self._level = round(_MIDDLE * (levels - 1)) if levels else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._level is None:
            maps, middle = self.network.forward_features(x), None
        else:
            maps, (middle,) = self.network.forward_intermediates(x, indices=[self._level])
        features = self.network.forward_head(maps, pre_logits=True).flatten(1)
        parts = self.network.forward_head(maps), features, features if middle is None else middle.float().mean((2, 3))
        return torch.cat([part.float() for part in parts], 1)


class _FullPrecision(nn.Module):
    """Keeps the head out of half precision, whose few digits would make confidences tie."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits: torch.Tensor = self.inner(x.float())
        return logits


class _Columns(nn.Module):
    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns))

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, self.columns]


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
        holder: Holder | None = None,
    ) -> None:
        """With a `holder` it is one of a series, which share their decoded images and compiled code."""
        require(batch_size is None or batch_size > 0, "The batch size must be 1 or more.")
        self.classifier, self.device, self.precision, self.features = classifier, device, precision, features
        fitting = _BATCH_PIXELS[device.type] / math.prod(classifier.preprocessing.size)
        self.batch_size = batch_size or min(2 ** max(0, int(math.log2(fitting))), 128 if device.type == "cpu" else 2048)
        self._at_once = self.batch_size  # lower once the device has run out of memory
        self._compile, self._holder, self._reporter = compile, holder, reporter
        self._width = WithFeatures(classifier.network).width if features else 0
        tune(device)
        self._fast: Forward = self.exact if precision == "fp32" else self._prepared(precision)

    @cached_property
    def exact(self) -> nn.Module:
        """From pixels on the 0 to 255 scale to logits, eagerly and in fp32."""
        return self._prepared("fp32")

    def expect(self, count: int) -> None:
        """Compile the model, if that many images repay it."""
        if isinstance(self._fast, nn.Module) and self._should_compile(count):
            self._fast = Compiled(self._fast, self._reporter, frozen=self._holder is None)

    def edges(self, ids: Ids) -> Ids:
        """Where in `ids`, which are sorted, each batch starts and the last one ends."""
        blocks = np.searchsorted(ids, np.arange(0, ids.max(initial=0) + BLOCK + 1, BLOCK))
        return np.concatenate([*(np.arange(a, b, self.batch_size) for a, b in pairwise(blocks)), [len(ids)]])

    def predict(self, files: Reader, ids: Ids, top_k: int) -> Generator[Prediction, None, None]:
        """Labels for `ids`, which are sorted, batch by batch. Each id ends in a label or a failure."""
        self.expect(len(ids))
        loader = Loader(files, self.classifier.preprocessing, self.device)
        load = ((self._holder and self._holder.hold(loader, ids)) or loader).load
        batches = (ids[start:end] for start, end in pairwise(self.edges(ids)))
        if self.device.type != "cpu":
            with closing(in_parallel(load, batches)) as loaded:
                yield from (self._label(batch, top_k) for batch in loaded)
            return
        # On a CPU, threads that each decode and run their own small batch beat all cores on one large batch.
        for part in (islice(batches, 1), batches):  # the first runs alone, to compile
            yield from in_parallel(lambda some: self._label(load(some), top_k), part)

    def classify(self, pixels: torch.Tensor) -> NDArray[np.int64]:
        """The top class of images that are already at the model's size, on the 0 to 255 scale."""
        parts = pixels.to(self.device).split(self.batch_size)
        run = in_parallel if pixels.is_cpu and self.device.type == "cpu" else map
        said = run(lambda some: self._label(Batch.of(some), 1).labels.top_ids[:, 0], parts)
        return np.concatenate(list(said)).astype(np.int64)

    def _should_compile(self, count: int) -> bool:
        if self._compile is not None or count < _NEVER_COMPILE_BELOW:
            return bool(self._compile)
        network = self.classifier.network
        if (self.device.type, self.precision) == ("cpu", "fp32") and not has_batch_norm(network):
            return False  # it is all matrix products, which compiling does not speed up
        flops = count_flops(network, self.classifier.preprocessing.input_size)
        return worth_compiling(self.device, flops * count, training=False)

    def _prepared(self, precision: str) -> nn.Module:
        network = copy.deepcopy(self.classifier.network).eval().requires_grad_(False)
        if precision != "fp32":
            head = network.get_classifier()  # type: ignore[operator]
            for name, module in list(network.named_modules()):
                if type(module) in (nn.Conv2d, nn.Linear) and module is not head:
                    module.to(DTYPES[precision])  # or autocast converts the weights again for every batch
                elif module is head and type(head) is nn.Linear:
                    network.set_submodule(name, _FullPrecision(head))
        whole = nn.Sequential(
            Normalize(self.classifier.preprocessing), WithFeatures(network) if self.features else network
        )
        if self.classifier.columns is not None:
            whole.append(_Columns(self.classifier.columns))
        return whole.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    @torch.no_grad()
    def _label(self, batch: Batch, top_k: int) -> Prediction:
        pixels = batch.claim().to(self.device)
        logits = self._logits(pixels)
        finite = logits.isfinite().all(1).cpu().numpy()
        if not finite.all() and self.precision != "fp32":  # an overflow, perhaps
            logits[~finite] = self.exact(pixels[~finite])
            finite = logits.isfinite().all(1).cpu().numpy()
        if broken := batch.ids[batch.usable & ~finite].tolist():
            raise NslabelsError(
                f"{self.classifier.name} gives NaN or infinite outputs, even in fp32, for the image with id "
                f"{broken[0]}. Its weights are damaged or its training diverged: use another model."
            )
        classes = len(self.classifier.classes)
        probs = logits[:, :classes].softmax(1)
        top = probs.topk(max(top_k, 2))
        margin, entropy = top.values[:, 0] - top.values[:, 1], torch.special.entr(probs).sum(1)
        parts = (top.indices[:, :top_k].int(), top.values[:, :top_k], margin, entropy)
        labels = SoftLabels(batch.ids[batch.usable], *(part.cpu().numpy()[batch.usable] for part in parts))
        if not self.features:
            return Prediction(labels, batch.failures, *[torch.empty(0)] * 3)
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
            return self._fast(pixels)[:count].float()
