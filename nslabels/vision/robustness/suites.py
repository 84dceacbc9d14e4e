"""Stressed images, made from an exam's. Every model is shown the very same ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nslabels.store.reader import File
from nslabels.store.tables import Ids
from nslabels.threads import cores
from nslabels.vision.loader import Loader
from nslabels.vision.preprocessing import Preprocessing
from nslabels.vision.robustness import corruptions, perturbations
from nslabels.vision.scoring import EvalSet

_BENCHMARK_SIDE = 224
_PIXELS_AT_ONCE = 32 * 224**2
_WORTH_PROCESSES = 3e6  # pixels of clean images
CPU = torch.device("cpu")


class Trial(NamedTuple):
    """Images under one kind of stress; or, with no severity, the frames of one sequence."""

    kind: str
    severity: int | None
    truth: NDArray[np.object_]
    pixels: Tensor  # uint8 (n, 3, h, w)


@dataclass(frozen=True, kw_only=True)
class Suite:
    suite: str  # `corruptions` or `perturbations`
    trials: Iterator[Trial]
    images: int  # for each kind and severity
    total: int  # images or sequences in all
    standard: tuple[str, ...]  # the kinds that the mean is taken over


def square(side: int, crop_pct: float = 1.0) -> Preprocessing:
    size = (3, side, side)
    return Preprocessing(
        input_size=size, interpolation="bilinear", mean=(), std=(), crop_pct=crop_pct, crop_mode="center"
    )


def corrupted(exam: EvalSet, seed: int) -> Suite:
    joblib, view = corruptions.extra("joblib"), _canvas(exam)
    corruptions.extra("imagecorruptions")
    jobs = cores() if len(exam.ids) * view.size[0] ** 2 > _WORTH_PROCESSES else 1

    def trials() -> Iterator[Trial]:
        with joblib.Parallel(min(jobs, len(corruptions.KINDS))) as parallel:
            for ids, truth, pixels in _clean(exam, view):
                images = np.ascontiguousarray(pixels.permute(0, 2, 3, 1))
                corrupt = joblib.delayed(corruptions.corrupt)
                made = parallel(corrupt(images, ids.tolist(), kind, seed) for kind in corruptions.KINDS)
                for (kind, five), severity in product(zip(corruptions.KINDS, made, strict=True), range(5)):
                    yield Trial(kind, severity + 1, truth, torch.from_numpy(five[severity]).permute(0, 3, 1, 2))

    total = len(exam.ids) * len(corruptions.KINDS) * len(corruptions.SEVERITIES)
    return Suite(suite="corruptions", trials=trials(), images=len(exam.ids), total=total, standard=corruptions.KINDS)


def perturbed(exam: EvalSet, seed: int) -> Suite:
    def trials() -> Iterator[Trial]:
        for ids, truth, pixels in _clean(exam, _canvas(exam)):
            for row, kind in product(range(len(ids)), perturbations.KINDS):
                frames = perturbations.sequence(pixels[row], kind, np.random.default_rng([seed, ids[row]]))
                yield Trial(kind, None, truth[row : row + 1], frames)

    kinds, count = tuple(perturbations.KINDS), len(exam.ids)
    return Suite(suite="perturbations", trials=trials(), images=count, total=count * len(kinds), standard=kinds)


def _canvas(exam: EvalSet) -> Preprocessing:
    """The benchmark's crop, or the centre square of smaller images. It depends on no model, so results compare."""
    files = exam.files.read(exam.ids[:: max(1, len(exam.ids) // 64)])
    side = int(np.median([min(file.width, file.height) for file in files if isinstance(file, File)]))
    return square(min(max(side, corruptions.MIN_SIDE), _BENCHMARK_SIDE), 0.875 if side >= 256 else 1.0)


def _clean(exam: EvalSet, view: Preprocessing) -> Iterator[tuple[Ids, NDArray[np.object_], Tensor]]:
    loader, size = Loader(exam.files, view, CPU), _PIXELS_AT_ONCE // view.size[0] ** 2
    for start in range(0, len(exam.ids), size):
        batch = loader.load(exam.ids[start : start + size])
        yield batch.ids[batch.usable], exam.truth[start : start + size][batch.usable], batch.usable_pixels
