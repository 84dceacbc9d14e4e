"""The inference pipeline: image ids are loaded in batches, run through a network, and come back as rows of floats."""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nslabels.errors import NslabelsError, require
from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.reader import Reader
from nslabels.store.tables import Ids
from nslabels.vision.backend import CALLS_TO_REPLAY, COMPILING, Backend, Forward
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import to_device
from nslabels.vision.fast_paths import PLAIN, Candidates, FastPath, FastPaths, Paths, Rows, note_once, report_dropped
from nslabels.vision.hardware import hardware
from nslabels.vision.loader import Batch, Loader, as_a_worker, in_parallel
from nslabels.vision.preprocessing import Preprocessing
from nslabels.vision.sample import SHARE, Sample, loading_candidates

# No batch spans two blocks of ids, so an image's batch does not depend on where a job began.
BLOCK = 4096
_SHORT_JOB_SAMPLE = 16  # images to check on, if the network is small enough
_MAX_SAMPLE = 64


@dataclass(frozen=True)
class Encoded:
    """One batch's results. Each id of the batch is in `ids` or in `failures`."""

    ids: Ids
    rows: NDArray[np.float32]  # (len(ids), the network's width)
    failures: list[Failure]


class Encoder:
    """Runs a network that takes normalised pixels and gives one row of floats for each image.

    The network stays as it is. Modules in `head` stay in fp32, whatever the `precision`. Encoders with the same
    `caches` are a series, which share their decoded images and compiled code. `int8` is tried if it is True, or if it
    is None and this is a long job in fp32. It would add little to the speed of bf16.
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
        int8: bool | None = False,
        caches: ImageCaches | None = None,
        head: Iterable[nn.Module] = (),
    ) -> None:
        require(batch_size is None or batch_size > 0, "The batch size must be 1 or more.")
        self.name = name
        self.preprocessing = preprocessing
        self.device = device
        self.precision = precision  # fp32 once half precision has failed its check, and int8 once that has passed
        self.batch_size = batch_size or hardware(device).batch_size(preprocessing.size)
        self.paths = FastPaths(reporter)
        self._hardware = hardware(device)
        self._backend = Backend(
            network,
            preprocessing,
            device,
            precision,
            reporter,
            name=name,
            batch_size=self.batch_size,
            head=head,
            frozen=caches is None,
        )
        self._compile = True if int8 and compile is None and device.type == "cpu" else compile
        self._int8 = int8
        self._caches = caches
        self._reporter = reporter
        self.sample: Sample | None = None  # the images that the paths were checked on
        self._expected = np.empty(0, np.float32)  # the plain path's answer for it

    @property
    def runtime(self) -> str:
        """What runs the network, once `prepare` has chosen it: torch, torch.compile or openvino."""
        if FastPath.OPENVINO in self.paths.in_use:
            return "openvino"
        return "torch.compile" if FastPath.COMPILED in self.paths.in_use else "torch"

    @cached_property
    def exact(self) -> nn.Module:
        """The network from pixels on the 0 to 255 scale to its outputs, eagerly and in fp32."""
        return self._backend.eager(self.paths.in_use - {FastPath.HALF})

    def prepare(self, files: Reader, ids: Ids, count: int | None = None) -> None:
        """Choose the fast paths for a job over `ids`, of which `count` are still to do (by default all).

        Each path is checked against the plain one on a few of the images. `encode` does this itself. Call it first
        where a job is many calls of `encode`, or records its `precision`.
        """
        remaining = len(ids) if count is None else count
        compiler = self._backend.compiler
        if self.sample is None:
            self.sample = Sample.draw(files, self.preprocessing, self.device, ids, self._sample_size(len(ids)))
            if self.sample is None:
                return
            candidates = self._backend.candidates() | loading_candidates(self.device, self._reporter)
            if compiler is FastPath.OPENVINO and self._should_compile(len(ids), remaining):
                candidates = {compiler: None} | candidates  # first, so that torch's forms are never built
            self._check(candidates, self.sample.pixels)
            self.sample.rule_out_unseen(self.paths)
        if compiler not in self.paths.checks and self._should_compile(len(ids), remaining):
            if compiler is FastPath.COMPILED:
                note_once(self._reporter, COMPILING)
            self.paths.check({compiler: None}, partial(self._trial, self.sample.pixels), self._expected)
        if FastPath.INT8 not in self.paths.checks:
            self._check_int8(self.sample)

    def edges(self, ids: Ids) -> Ids:
        """Return where in `ids`, which are sorted, each batch starts and the last one ends."""
        blocks = np.searchsorted(ids, np.arange(0, ids.max(initial=0) + BLOCK + 1, BLOCK))
        return np.concatenate([*(np.arange(a, b, self.batch_size) for a, b in pairwise(blocks)), [len(ids)]])

    def encode(self, files: Reader, ids: Ids) -> Generator[Encoded, None, None]:
        """Yield the rows of `ids`, which are sorted, batch by batch and in order."""
        self.prepare(files, ids)
        loader = Loader(files, self.preprocessing, self.device, self.paths.in_use, self._reporter)
        load = ((self._caches and self._caches.hold(loader, ids)) or loader).load
        batches = (ids[start:end] for start, end in pairwise(self.edges(ids)))
        if not self._hardware.runs_ahead:
            # On a CPU, threads that each decode and run their own small batch beat all cores on one large batch.
            yield from in_parallel(lambda some: self._start(load(some))(), batches)
            return
        with closing(in_parallel(load, batches)) as loaded:
            # The device has the next batch to work on while this one's results are stored.
            for finish, _ in pairwise(chain(map(self._start, loaded), [None])):
                assert finish
                yield finish()

    def encode_pixels(self, pixels: Tensor) -> NDArray[np.float32]:
        """Return the rows of (n, 3, h, w) images that are already at the network's size, on the 0 to 255 scale."""
        if not self.paths.checks:
            self._check(self._backend.candidates(), lambda _: pixels[: self._sample_size(len(pixels))])
        parts = pixels.to(self.device).split(self.batch_size)
        run = map if self._hardware.runs_ahead or len(parts) == 1 else in_parallel
        return np.concatenate(list(run(lambda some: self._start(Batch.of(some))().rows, parts)))

    def plain_answers(self, pixels: Tensor) -> Rows:
        """Return what the plain path makes of images at the network's size, in the form that checks compare."""
        return self._trial(lambda _: pixels, PLAIN)

    def _reduce(self, outputs: Tensor) -> Tensor:
        """Return what is to leave the device of a batch's outputs."""
        return outputs

    def _comparable(self, outputs: Tensor) -> Tensor:
        """Return what the check of the fast paths compares of a batch's outputs."""
        return outputs

    # Choosing the fast paths

    def _sample_size(self, count: int) -> int:
        budget = math.inf if self.paths.thorough else self._hardware.check_flops
        affordable = min(_SHORT_JOB_SAMPLE, budget / max(1, self._backend.rough_flops))
        return int(np.clip(max(affordable, count * SHARE), 2, _MAX_SAMPLE))

    def _check(self, candidates: Candidates, pixels: Callable[[Paths], Tensor]) -> None:
        self._expected = self.plain_answers(pixels(PLAIN))
        self.paths.check(candidates, partial(self._trial, pixels), self._expected)
        if FastPath.HALF not in self.paths.in_use:
            self.precision = "fp32"
        self._hardware.configure()  # only now, or cuDNN would tune itself for the sample too

    def _check_int8(self, sample: Sample) -> None:
        reason = self._backend.why_not_int8(self.paths.in_use)
        if reason and self._int8:
            report_dropped(self._reporter, FastPath.INT8, reason)
        if not (self._int8 or (self._int8 is None and self.precision == "fp32")):
            reason = "it is only for cached features, by default where there is no bf16"
        self.paths.check({FastPath.INT8: reason}, partial(self._trial, sample.pixels), self._expected)
        if FastPath.INT8 in self.paths.in_use:
            self.precision = "int8"

    def _should_compile(self, total: int, remaining: int) -> bool:
        if self._compile is not None:
            return self._compile
        return self._backend.repays_compiling(self.precision, total, remaining)

    @torch.no_grad()
    def _trial(self, load: Callable[[Paths], Tensor], paths: Paths) -> Rows:
        """Return what these paths make of the sample."""
        pixels = load(paths).to(self.device)
        outputs: Forward = partial(self._backend.run, paths)
        if FastPath.COMPILED in paths:
            if not self._hardware.runs_ahead:
                # Compiled code is for one number of threads. It is made on this thread, since torch 2.11 can crash
                # once a thread that has compiled has ended.
                outputs = partial(as_a_worker, outputs)
            for _ in range(CALLS_TO_REPLAY - 1):  # on other images, so that a graph that ignores its input is caught
                outputs(torch.zeros_like(pixels[:1]))
        return self._comparable(outputs(pixels)).cpu().numpy()

    # Running a batch

    @torch.no_grad()
    def _start(self, batch: Batch) -> Callable[[], Encoded]:
        """Queue a batch's work on the device, and return a function that waits for its results."""
        pixels = batch.claim().to(self.device)
        results = self._hardware.download(self._results(self.paths.in_use, pixels))
        return lambda: self._finish(batch, pixels, results().numpy())

    def _results(self, paths: Paths, pixels: Tensor) -> Tensor:
        """Return one tensor, for one copy to the host: 1 where the outputs are finite, and then the rows."""
        outputs = self._backend.run(paths, pixels)
        return torch.column_stack([outputs.isfinite().all(1), self._reduce(outputs)])

    @torch.no_grad()
    def _finish(self, batch: Batch, pixels: Tensor, results: NDArray[np.float32]) -> Encoded:
        overflowed = np.flatnonzero(batch.usable & (results[:, 0] == 0))
        if len(overflowed) and self.precision != "fp32":
            again = pixels[to_device(overflowed, self.device)]
            results[overflowed] = self._results(PLAIN, again).cpu().numpy()
        if broken := batch.ids[batch.usable & (results[:, 0] == 0)].tolist():
            raise NslabelsError(
                f"{self.name} gives NaN or infinite outputs, even in fp32, for the image with id "
                f"{broken[0]}. Its weights are damaged or its training diverged: use another model."
            )
        if len(overflowed):
            note_once(
                self._reporter,
                f"Some images overflow in {self.precision}, and are done again in fp32. "
                "If that is slow, choose another --precision.",
            )
        return Encoded(batch.ids[batch.usable], results[batch.usable, 1:], batch.failures)
