"""The student's input noise: crop, flip, RandAugment and cutout, drawn for each image and applied to the batch.

All draws happen on the host. So the device is never asked which images got an op, and an op touches only those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nslabels.options.training import MAX_MAGNITUDE, TrainOptions
from nslabels.vision.device import to_device
from nslabels.vision.preprocessing import luma, warp

_GREY = 128.0
Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Augment:
    """The input noise. Its fields are the options of the same names."""

    min_crop: float
    shift: float
    hflip: float
    vflip: float
    ops: int
    magnitude: float
    color: bool
    cutout: float

    @classmethod
    def of(cls, options: TrainOptions) -> "Augment":
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def __call__(
        self, images: Tensor, size: tuple[int, int], rng: np.random.Generator, mine: Mask | None = None
    ) -> Tensor:
        """Turn uint8 pre-crop images (n, 3, h, w) into float (n, 3, *size), on the 0 to 255 scale.

        If the images are only `mine` of a batch that ranks share, they get the noise that they would get in the whole.
        """
        mine = np.ones(len(images), bool) if mine is None else mine
        names = [*_GEOMETRY, *(_COLOR if self.color else ()), "identity"]
        chosen = rng.integers(len(names), size=(self.ops, len(mine)))[:, mine]
        strengths = rng.uniform(-1, 1, (self.ops, len(mine)))[:, mine] * self.magnitude / MAX_MAGNITUDE

        # Crop, flips and geometric ops make one matrix for each image, so it is resampled once.
        matrices = self._crops(len(mine), images.shape[2:], size, rng)[mine]
        for ops, strength in zip(chosen, strengths, strict=True):
            for op, matrix in enumerate(_GEOMETRY.values()):
                matrices[ops == op] @= matrix(strength[ops == op])
        x = warp(images.float(), to_device(matrices[:, :2], images.device), size)

        for ops, strength in zip(chosen, strengths, strict=True):
            # Sorted by op, each op's rows are one slice, so two copies to the device serve them all.
            order = np.argsort(ops, stable=True)
            rows = to_device(order, x.device)
            amounts = to_device(strength[order], x.device).view(-1, 1, 1, 1)
            for name, (start, end) in zip(names, pairwise(ops[order].searchsorted(range(len(names) + 1))), strict=True):
                if name in _COLOR and start < end:
                    x[rows[start:end]] = _COLOR[name](x[rows[start:end]], amounts[start:end]).clamp_(0, 255)
        return self._cut_out(x, rng.random((3, len(mine), 1))[:, mine]) if self.cutout else x

    def _crops(
        self, n: int, shape: Sequence[int], size: tuple[int, int], rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """Return random crops and flips as (n, 3, 3) matrices from the output's coordinates to the input's, -1 to 1."""
        whole = np.array([shape[1], shape[0]])
        proportions = np.array([size[1], size[0]]) / min(size)
        largest = proportions * (whole / proportions).min()  # the largest crop that has the output's proportions
        area = rng.uniform(self.min_crop, 1, (n, 1))
        # As in RandomResizedCrop, the aspect ratio is log-uniform from 3/4 to 4/3, and each side takes half of it.
        stretch = (4 / 3) ** (rng.uniform(-1, 1, (n, 1)) * (self.min_crop < 1) * [0.5, -0.5])
        sides = np.minimum(largest * np.sqrt(area) * stretch, whole)
        margin = self.shift * largest.min()
        corner = np.rint(rng.uniform(-margin, whole - sides + margin))  # whole pixels keep an unscaled crop sharp
        flips = np.where(rng.random((n, 2)) < [self.hflip, self.vflip], -1, 1)
        matrices = np.tile(np.eye(3), (n, 1, 1))
        matrices[:, [0, 1], [0, 1]] = flips * sides / whole
        matrices[:, :2, 2] = (2 * corner + sides) / whole - 1
        return matrices

    def _cut_out(self, x: Tensor, uniform: NDArray[np.float64]) -> Tensor:
        """Grey one square of each image. `uniform` is (3, n, 1): its centre's row and column, and its size."""
        height, width = x.shape[2:]
        row, column, side = to_device(uniform * np.array([height, width, min(height, width)])[:, None, None], x.device)
        rows = (torch.arange(height, device=x.device) + 0.5 - row).abs() < side * self.cutout / 2
        columns = (torch.arange(width, device=x.device) + 0.5 - column).abs() < side * self.cutout / 2
        return x.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], _GREY)


Matrices = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def _entry(row: int, column: int, most: float) -> Matrices:
    """Return the op that sets one entry of the matrix, which is a shear or a translation."""

    def matrices(strength: NDArray[np.float64]) -> NDArray[np.float64]:
        result = np.tile(np.eye(3), (len(strength), 1, 1))
        result[:, row, column] = strength * most
        return result

    return matrices


def _rotate(strength: NDArray[np.float64]) -> NDArray[np.float64]:
    angle = strength * math.radians(30)
    result = np.tile(np.eye(3), (len(strength), 1, 1))
    result[:, 0, 0] = result[:, 1, 1] = np.cos(angle)
    result[:, 0, 1] = -np.sin(angle)
    result[:, 1, 0] = np.sin(angle)
    return result


def _enhance(degenerate: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Return an op like Pillow's ImageEnhance, which moves towards a degenerate image or away from it."""
    return lambda x, strength: torch.lerp(x, degenerate(x), -0.9 * strength)


def _smooth(x: Tensor) -> Tensor:
    """Apply Pillow's SMOOTH filter, which weighs the centre 5 and each of its 8 neighbours 1."""
    return (9 * functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) + 4 * x) / 13


def _autocontrast(x: Tensor, _: Tensor) -> Tensor:
    low = x.amin((2, 3), keepdim=True)
    high = x.amax((2, 3), keepdim=True)
    return torch.where(high - low >= 1, (x - low) * (255 / (high - low).clamp(min=1)), x)


def _equalize(x: Tensor, _: Tensor) -> Tensor:
    """Equalise each channel's histogram: a level becomes the share of the pixels that are darker."""
    levels = x.round().long().flatten(2)
    counts = x.new_zeros(len(x), 3, 256).scatter_add_(2, levels, x.new_ones(1).expand_as(levels))
    darker = counts.cumsum(2) - counts
    most = darker.gather(2, levels.amax(2, keepdim=True))
    equalized = (darker * (255 / most.clamp(min=1))).gather(2, levels).view(x.shape)
    return torch.where(most[..., None] > 0, equalized, x)


def _posterize(x: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (4 * strength.abs()).round()  # it drops up to 4 of the 8 bits
    return (x.round() / step).floor() * step


# Each op takes strengths from -1 to 1.
_GEOMETRY: dict[str, Matrices] = {
    "rotate": _rotate,
    "shear_x": _entry(0, 1, 0.3),
    "shear_y": _entry(1, 0, 0.3),
    "translate_x": _entry(0, 2, 0.6),  # the image is 2 wide
    "translate_y": _entry(1, 2, 0.6),
}
_COLOR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "autocontrast": _autocontrast,
    "brightness": _enhance(torch.zeros_like),
    "color": _enhance(luma),
    "contrast": _enhance(lambda x: luma(x).mean((2, 3), keepdim=True)),
    "equalize": _equalize,
    "posterize": _posterize,
    "sharpness": _enhance(_smooth),
    "solarize": lambda x, strength: torch.where(x >= 256 * (1 - strength.abs()), 255 - x, x),
}
