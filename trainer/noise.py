"""The student's input noise: crop, flip, RandAugment and cutout, drawn for each image and applied to the batch.

All draws happen on the host. So the device is never asked which images got an op, and an op touches only those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nslabels.vision.device import to_device
from nslabels.vision.preprocessing import luma, warp

MAX_MAGNITUDE = 10
_GREY = 128.0
Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Noise:
    min_crop: float  # the smallest share of the image's area that a crop keeps
    shift: float  # how far a crop may stray outside the image, as a share of its side
    hflip: float  # probabilities
    vflip: float
    ops: int  # RandAugment ops for each image
    magnitude: float  # an op's strength is uniform up to this, where 10 is its whole range
    color: bool
    cutout: float  # the largest side of the grey square, as a share of the image's

    def __call__(self, canvas: Tensor, size: int, rng: np.random.Generator, mine: Mask | None = None) -> Tensor:
        """From uint8 (n, 3, h, w) to float (n, 3, size, size), on the 0 to 255 scale.

        If the canvases are only `mine` of a larger batch, they get the noise that they would get in it.
        """
        mine = np.ones(len(canvas), bool) if mine is None else mine
        names = [*_GEOMETRY, *(_COLOR if self.color else ()), "identity"]
        chosen = rng.integers(len(names), size=(self.ops, len(mine)))
        strengths = rng.uniform(-1, 1, chosen.shape) * self.magnitude / MAX_MAGNITUDE
        chosen, strengths = chosen[:, mine], strengths[:, mine]

        # Crop, flips and geometric ops make one matrix for each image, so it is resampled once.
        matrices = self._crops(len(mine), canvas.shape[2], canvas.shape[3], rng)[mine]
        for ops, strength in zip(chosen, strengths, strict=True):
            for op, matrix in enumerate(_GEOMETRY.values()):
                rows = np.flatnonzero(ops == op)
                matrices[rows] @= matrix(strength[rows])
        x = warp(canvas.float(), to_device(matrices[:, :2], canvas.device), size)

        for ops, strength in zip(chosen, strengths, strict=True):
            order = np.argsort(ops, stable=True)
            places, amounts = to_device(order, x.device), to_device(strength[order], x.device).view(-1, 1, 1, 1)
            for name, (start, end) in zip(names, pairwise(ops[order].searchsorted(range(len(names) + 1))), strict=True):
                if name in _COLOR and start < end:
                    some = places[start:end]
                    x[some] = _COLOR[name](x[some], amounts[start:end]).clamp_(0, 255)
        return self._cut_out(x, rng.random((3, len(mine), 1))[:, mine]) if self.cutout else x

    def _crops(self, n: int, height: int, width: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """(n, 3, 3): from the output's coordinates to the canvas's, both running from -1 to 1."""
        canvas, short = np.array([width, height]), min(height, width)
        area = rng.uniform(self.min_crop, 1, (n, 1))
        aspect = (4 / 3) ** (rng.uniform(-1, 1, (n, 1)) * (self.min_crop < 1) * [0.5, -0.5])
        sides = np.minimum(short * np.sqrt(area) * aspect, canvas)
        stray = self.shift * short
        # Whole-pixel corners keep an unscaled crop sharp.
        corner = np.rint(rng.uniform(-stray, canvas - sides + stray))
        flips = np.where(rng.random((n, 2)) < [self.hflip, self.vflip], -1, 1)
        matrices = np.tile(np.eye(3), (n, 1, 1))
        matrices[:, [0, 1], [0, 1]] = flips * sides / canvas
        matrices[:, :2, 2] = (2 * corner + sides) / canvas - 1
        return matrices

    def _cut_out(self, x: Tensor, uniform: NDArray[np.float64]) -> Tensor:
        size = x.shape[-1]
        draws = to_device(uniform * size, x.device)
        inside = (torch.arange(size, device=x.device) + 0.5 - draws[:2]).abs() < draws[2] * self.cutout / 2
        return x.masked_fill_(inside[0, :, None, :, None] & inside[1, :, None, None, :], _GREY)


Matrices = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def _entry(row: int, column: int, most: float) -> Matrices:
    def matrices(strength: NDArray[np.float64]) -> NDArray[np.float64]:
        result = np.tile(np.eye(3), (len(strength), 1, 1))
        result[:, row, column] = strength * most
        return result

    return matrices


def _rotate(strength: NDArray[np.float64]) -> NDArray[np.float64]:
    angle, result = strength * math.radians(30), np.tile(np.eye(3), (len(strength), 1, 1))
    result[:, 0, 0] = result[:, 1, 1] = np.cos(angle)
    result[:, 0, 1], result[:, 1, 0] = -np.sin(angle), np.sin(angle)
    return result


def _enhance(degenerate: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Pillow's ImageEnhance: move towards a degenerate image, or away from it."""
    return lambda x, strength: torch.lerp(x, degenerate(x), -0.9 * strength)


def _smooth(x: Tensor) -> Tensor:
    return (9 * functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) + 4 * x) / 13


def _autocontrast(x: Tensor, _: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return torch.where(high - low >= 1, (x - low) * (255 / (high - low).clamp(min=1)), x)


def _equalize(x: Tensor, _: Tensor) -> Tensor:
    levels = x.round().long().flatten(2)
    counts = x.new_zeros(len(x), 3, 256).scatter_add_(2, levels, x.new_ones(1).expand_as(levels))
    darker = counts.cumsum(2) - counts
    most = darker.gather(2, levels.amax(2, keepdim=True))
    equalized = (darker * (255 / most.clamp(min=1))).gather(2, levels).view(x.shape)
    return torch.where(most[..., None] > 0, equalized, x)


def _posterize(x: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (4 * strength.abs()).round()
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
