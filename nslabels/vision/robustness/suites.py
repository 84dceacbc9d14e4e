"""Corrupted and perturbed versions of an evaluation set. Every model is shown the very same images."""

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
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.loader import Loader
from nslabels.vision.preprocessing import Preprocessing
from nslabels.vision.robustness import corruptions, perturbations

_BENCHMARK_SIDE = 224
_PIXELS_AT_ONCE = 32 * 224**2
_WORTH_PROCESSES = 3e6  # pixels of clean images
CPU = torch.device("cpu")


class SuiteBatch(NamedTuple):
    """These are images under one corruption or, with no severity, the frames of one sequence."""

    kind: str
    severity: int | None
    truth: NDArray[np.object_]
    pixels: Tensor  # uint8 (n, 3, h, w)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A suite is one benchmark's images, made as they are asked for."""

    name: str  # `corruptions` or `perturbations`
    batches: Iterator[SuiteBatch]
    images: int  # for each kind and severity
    total: int  # images or sequences in all
    standard: tuple[str, ...]  # the kinds that the mean is taken over


def square(side: int, crop_pct: float = 1.0) -> Preprocessing:
    size = (3, side, side)
    return Preprocessing(
        input_size=size, interpolation="bilinear", mean=(), std=(), crop_pct=crop_pct, crop_mode="center"
    )


def corrupted(eval_set: EvalSet, seed: int) -> Suite:
    joblib = corruptions.extra("joblib")
    preprocessing = _benchmark_crop(eval_set)
    corruptions.extra("imagecorruptions")
    jobs = cores() if len(eval_set.ids) * preprocessing.size[0] ** 2 > _WORTH_PROCESSES else 1

    def batches() -> Iterator[SuiteBatch]:
        with joblib.Parallel(min(jobs, len(corruptions.KINDS))) as parallel:
            for ids, truth, pixels in _clean_batches(eval_set, preprocessing):
                images = np.ascontiguousarray(pixels.permute(0, 2, 3, 1))
                corrupt = joblib.delayed(corruptions.corrupt)
                made = parallel(corrupt(images, ids.tolist(), kind, seed) for kind in corruptions.KINDS)
                for (kind, by_severity), severity in product(zip(corruptions.KINDS, made, strict=True), range(5)):
                    yield SuiteBatch(
                        kind, severity + 1, truth, torch.from_numpy(by_severity[severity]).permute(0, 3, 1, 2)
                    )

    total = len(eval_set.ids) * len(corruptions.KINDS) * len(corruptions.SEVERITIES)
    return Suite(
        name="corruptions", batches=batches(), images=len(eval_set.ids), total=total, standard=corruptions.KINDS
    )


def perturbed(eval_set: EvalSet, seed: int) -> Suite:
    def batches() -> Iterator[SuiteBatch]:
        for ids, truth, pixels in _clean_batches(eval_set, _benchmark_crop(eval_set)):
            for row, kind in product(range(len(ids)), perturbations.KINDS):
                frames = perturbations.sequence(pixels[row], kind, np.random.default_rng([seed, ids[row]]))
                yield SuiteBatch(kind, None, truth[row : row + 1], frames)

    kinds = tuple(perturbations.KINDS)
    count = len(eval_set.ids)
    return Suite(name="perturbations", batches=batches(), images=count, total=count * len(kinds), standard=kinds)


def _benchmark_crop(eval_set: EvalSet) -> Preprocessing:
    """Return ImageNet's crop, or the centre square of smaller images. It depends on no model, so results compare."""
    files = eval_set.files.read(eval_set.ids[:: max(1, len(eval_set.ids) // 64)])
    side = int(np.median([min(file.width, file.height) for file in files if isinstance(file, File)]))
    return square(min(max(side, corruptions.MIN_SIDE), _BENCHMARK_SIDE), 0.875 if side >= 256 else 1.0)


def _clean_batches(
    eval_set: EvalSet, preprocessing: Preprocessing
) -> Iterator[tuple[Ids, NDArray[np.object_], Tensor]]:
    loader = Loader(eval_set.files, preprocessing, CPU)
    size = _PIXELS_AT_ONCE // preprocessing.size[0] ** 2
    for start in range(0, len(eval_set.ids), size):
        batch = loader.load(eval_set.ids[start : start + size])
        yield batch.ids[batch.usable], eval_set.truth[start : start + size][batch.usable], batch.usable_pixels
