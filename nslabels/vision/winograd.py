"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications (Lavin and Gray 2016).

Each 6x6 tile of the input gives 4x4 outputs. In the transformed space that is 36 matrix products over the channels.
Results differ from torch's by about 1e-5 of the largest, so it is for fp32 only. Autograd gives the backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_MIN_CHANNELS = 64  # below which the transforms cost more than they save
_MAX_PLACES = 64 * 64  # since training keeps the tiles, which are 2.25 times the input


def _both_ways(rows: list[list[float]]) -> Tensor:
    """Return a transform of a line as one of a flattened square."""
    line = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(line, line).float()


_POINTS = 0, 1, -1, 2, -2  # at which the polynomials are evaluated, besides infinity
_OF_INPUT = _both_ways(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OF_WEIGHT = _both_ways(
    [[a**power / math.prod(a - b for b in _POINTS if b != a) for power in range(3)] for a in _POINTS] + [[0, 0, 1]]
)
_TO_OUTPUT = _both_ways([[*(a**power for a in _POINTS), power == 3] for power in range(4)])


def suits_layer(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """Return whether a layer gains. With AVX-512, oneDNN's own convolution can be twice as fast as this."""
    plain = (weight.shape[2:], stride, padding, dilation, groups) == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return plain and min(weight.shape[:2]) >= _MIN_CHANNELS and torch.backends.cpu.get_cpu_capability() == "AVX2"


def suits_map(x: Tensor, weight: Tensor) -> bool:
    """Return whether an input gains. One that fills its tiles badly needs more channels for that."""
    height, width = x.shape[2:]
    filled = height * width / ((height + -height % 4) * (width + -width % 4))
    fits = min(height, width) >= 4 and height * width <= _MAX_PLACES
    return fits and min(weight.shape[:2]) * filled**2 >= _MIN_CHANNELS


def transformed(weight: Tensor) -> Tensor:
    """Return (outputs, inputs, 3, 3) weights as (36, inputs, outputs) filters."""
    return (_OF_WEIGHT @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2]).mT


def convolve(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of `x` with `transformed` weights, channels last."""
    count, inputs, height, width = x.shape
    down = math.ceil(height / 4)  # tiles
    across = math.ceil(width / 4)
    outputs = filters.shape[2]
    padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * across - width + 1, 1, 4 * down - height + 1))
    # Gathering whole pixels by number is much faster than copying strided views, above all in the backward pass.
    pixels = torch.arange(padded.numel() // inputs).view(padded.shape[:3])
    by_place_in_tile = pixels.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2)
    tiles = padded.reshape(-1, inputs).index_select(0, by_place_in_tile.flatten())
    products = (_OF_INPUT @ tiles.view(36, -1)).view(36, -1, inputs) @ filters
    squares = (_TO_OUTPUT @ products.view(36, -1)).view(-1, outputs)
    places = torch.arange(len(squares)).view(4, 4, count, down, across).permute(2, 3, 0, 4, 1)
    y = squares.index_select(0, places.reshape(count, 4 * down, 4 * across)[:, :height, :width].flatten())
    return (y if bias is None else y.add_(bias)).view(count, height, width, outputs).permute(0, 3, 1, 2)
