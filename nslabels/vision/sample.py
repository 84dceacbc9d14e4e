"""The few images of a job on which its fast paths are checked."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nslabels.options.shared import Precision
from nslabels.progress import Reporter
from nslabels.store.reader import File, Reader
from nslabels.store.tables import Ids
from nslabels.vision import libraries
from nslabels.vision.backend import Backend
from nslabels.vision.device import unusable_gpu
from nslabels.vision.fast_paths import PLAIN, Candidates, FastPath, FastPaths, Paths, Rows, note_once
from nslabels.vision.hardware import hardware
from nslabels.vision.loader import LOADING_PATHS, MIN_GPU_SIDE, Fetched, Loader
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import Preprocessing

SHARE = 1 / 300  # of a long job's images, so that even a plain path five times slower costs under 2% of it
_DRAWS = 8  # of a sample, until one has a readable image
_FOR_TRAINING = 8  # images
_MAX_PIXELS = 50_000_000  # in a short job's sample, which Pillow decodes at full size


class Sample:
    """Images that are read once, and decoded by any set of paths."""

    def __init__(self, loader: Callable[[Paths], Loader], fetched: Fetched, plain: Tensor) -> None:
        self._loader = loader
        self._fetched = fetched
        self._pixels = {PLAIN: plain}
        self._used: Counter[FastPath] = Counter()

    @classmethod
    def draw(cls, files: Reader, view: Preprocessing, device: torch.device, ids: Ids, count: int) -> "Sample | None":
        """Return up to `count` usable images of `ids`, the same ones every time; or None, if none is found."""
        loader = partial(Loader, files, view, device)
        plain = loader(PLAIN)
        drawn = ids[np.random.default_rng(0).choice(len(ids), min(len(ids), _DRAWS * count), replace=False)]
        for start in range(0, len(drawn), count):
            some = drawn[start : start + count]
            fetched = plain.read(some)
            pixels = sum(file.width * file.height for file in fetched.files.values() if isinstance(file, File))
            if pixels > _MAX_PIXELS:
                fetched = plain.read(some[: max(1, len(some) * _MAX_PIXELS // pixels, int(len(ids) * SHARE))])
            batch = plain.decode(fetched)
            if batch.usable.any():
                usable = fetched if batch.usable.all() else plain.read(batch.ids[batch.usable])
                return cls(loader, usable, batch.usable_pixels)
        return None

    def pixels(self, paths: Paths) -> Tensor:
        """Return the images as these paths load them. A decoder that refuses all of them raises its error."""
        paths &= LOADING_PATHS
        if paths not in self._pixels:
            loader = self._loader(paths)
            batch = loader.decode(self._fetched)
            for decoder, error in loader.errors.items():
                if not loader.used[decoder]:
                    raise error
            self._used += loader.used
            self._pixels[paths] = batch.claim()
        return self._pixels[paths]

    def rule_out_unseen(self, paths: FastPaths) -> None:
        """Turn off the GPU's paths if the sample did not go through them."""
        if FastPath.NVJPEG in paths.in_use and not self._used[FastPath.NVJPEG]:
            paths.rule_out(FastPath.NVJPEG, f"none of the images checked is a plain JPEG of {MIN_GPU_SIDE} px or more")
        if FastPath.KERNEL in paths.in_use and not (FastPath.NVJPEG in paths.in_use and self._used[FastPath.KERNEL]):
            paths.rule_out(FastPath.KERNEL, "nvJPEG gave it none of the images checked")


def loading_candidates(device: torch.device, reporter: Reporter) -> Candidates:
    """Return the loading paths, and give a notice of each thing that this machine lacks for them."""
    if device.type == "cpu" and (problem := unusable_gpu()):
        note_once(reporter, problem)

    def lacking(library: libraries.Library) -> str | None:
        if library.failure:
            note_once(reporter, f"{library.failure}. {library.consequence}")
        return library.failure

    libjpeg = lacking(libraries.torchcodec())
    nvjpeg = libjpeg if hardware(device).decodes_jpegs else "it needs an NVIDIA GPU"
    kernel = nvjpeg or lacking(libraries.resize_kernel())
    return {FastPath.REDUCED: None, FastPath.LIBJPEG: libjpeg, FastPath.NVJPEG: nvjpeg, FastPath.KERNEL: kernel}


def checked_loader(files: Reader, view: Preprocessing, device: torch.device, ids: Ids, reporter: Reporter) -> Loader:
    """Return a loader whose pixels agree with the plain path's, for a job that has no trained model to compare by."""
    paths = FastPaths(reporter)
    if sample := Sample.draw(files, view, device, ids, _FOR_TRAINING):

        def pixels(some: Paths) -> Rows:
            return sample.pixels(some).flatten(1).cpu().numpy().astype(np.float32)

        paths.check(loading_candidates(device, reporter), pixels, pixels(PLAIN))
        sample.rule_out_unseen(paths)
    return Loader(files, view, device, paths.in_use, reporter)


@torch.no_grad()
def checked_precision(
    start: Classifier, files: Reader, device: torch.device, precision: Precision, ids: Ids, reporter: Reporter
) -> Precision:
    """Return `precision` for a training from `start`; or fp32, if that gives it other probabilities."""
    view = start.preprocessing
    sample = None if precision == "fp32" else Sample.draw(files, view, device, ids, _FOR_TRAINING)
    if sample is None:
        return precision
    pixels = sample.pixels(PLAIN).to(device)
    backend = Backend(start.network, view, device, precision, reporter, name="the model", batch_size=len(pixels))

    def probabilities(some: Paths) -> Rows:
        return backend.run(some, pixels).softmax(1).cpu().numpy()

    paths = FastPaths(reporter)
    paths.check({FastPath.HALF: None}, probabilities, probabilities(PLAIN))
    return precision if paths.in_use else "fp32"
