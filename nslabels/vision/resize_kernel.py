"""One Triton kernel that resizes and crops images of different sizes. `Preprocessing.crop` is its reference.

That takes a few launches for each size of image, which on a fast GPU cost more than decoding them.
"""

import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from nslabels.vision.device import to_device
from nslabels.vision.preprocessing import Preprocessing

_BLOCK = 256  # output pixels for each program
Window = tuple[int, int, int, int]  # the height and width of an image once resized, and the crop's top and left


def crop_into(
    out: Tensor, rows: Sequence[int], images: Sequence[Tensor], windows: Sequence[Window], view: Preprocessing
) -> None:
    """Resize uint8 (3, h, w) images, all of which `view.covers`, into their rows of a contiguous (n, *size, 3)."""
    plans: list[int] = []
    for row, image, window in zip(rows, images, windows, strict=True):
        plans += (image.data_ptr(), row, *image.shape, *image.stride(), *window)
    grid = len(rows), math.ceil(math.prod(view.size) / _BLOCK)
    _crop[grid](to_device(np.array(plans), out.device), out, *view.size, view.interpolation == "bicubic", _BLOCK)


@triton.jit
def _weight(distance: tl.tensor, cubic: tl.constexpr) -> tl.tensor:
    """Return Pillow's filter: Keys' cubic with a = -0.5, or a triangle."""
    d = tl.abs(distance)
    if cubic:
        weight = tl.where(d < 1, 1 + d * d * (1.5 * d - 2.5), 2 - d * (4 - d * (2.5 - 0.5 * d)))
        weight = tl.where(d < 2, weight, 0.0)
    else:
        weight = tl.maximum(1 - d, 0.0)
    return weight


@triton.jit
def _taps(place: tl.tensor, have: tl.tensor, want: tl.tensor, cubic: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return, along one axis: each output's centre in the source, its first tap, the filter's stretch, the taps."""
    scale = have.to(tl.float32) / want.to(tl.float32)
    stretch = tl.maximum(scale, 1.0)
    reach = stretch * 2 if cubic else stretch
    centre = (place.to(tl.float32) + 0.5) * scale
    return centre, tl.floor(centre - reach + 0.5).to(tl.int32), stretch, (2 * reach).to(tl.int32) + 1


@triton.jit
def _field(plan: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """Return one number of an image's plan. Within an image 32 bits are enough, and take half the instructions."""
    return tl.load(plan + index).to(tl.int32)


@triton.jit
def _level(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value + 0.5, 0.0), 255.0).to(tl.uint8)


@triton.jit
def _crop(
    plans: tl.tensor,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    cubic: tl.constexpr,
    block: tl.constexpr,
) -> None:
    # A plan is 12 numbers: the image's address, its row of `out`, its shape, its strides, and its window.
    plan = plans + 12 * tl.program_id(0)
    source = tl.load(plan).to(tl.pointer_type(tl.uint8))
    source_height = _field(plan, 3)
    source_width = _field(plan, 4)
    channel_stride = _field(plan, 5)
    y_stride = _field(plan, 6)
    x_stride = _field(plan, 7)
    pixel = tl.program_id(1) * block + tl.arange(0, block)
    resized_y = pixel // width + _field(plan, 10)
    resized_x = pixel % width + _field(plan, 11)
    centre_y, first_y, stretch_y, taps_y = _taps(resized_y, source_height, _field(plan, 8), cubic)
    centre_x, first_x, stretch_x, taps_x = _taps(resized_x, source_width, _field(plan, 9), cubic)

    # A sum for each channel: one of shape [block, 3] would be shuffled through shared memory at every tap.
    red = tl.zeros([block], tl.float32)
    green = tl.zeros([block], tl.float32)
    blue = tl.zeros([block], tl.float32)
    total = tl.zeros([block], tl.float32)
    for tap_y in range(taps_y):
        y = first_y + tap_y
        weight_y = tl.where((y >= 0) & (y < source_height), _weight((y + 0.5 - centre_y) / stretch_y, cubic), 0.0)
        for tap_x in range(taps_x):
            x = first_x + tap_x
            weight_x = tl.where((x >= 0) & (x < source_width), _weight((x + 0.5 - centre_x) / stretch_x, cubic), 0.0)
            weight = weight_y * weight_x
            counts = weight != 0  # which no tap outside the image does
            tap = source + (y * y_stride + x * x_stride)
            red += weight * tl.load(tap, counts, 0)
            green += weight * tl.load(tap + channel_stride, counts, 0)
            blue += weight * tl.load(tap + 2 * channel_stride, counts, 0)
            total += weight

    target = out + 3 * (tl.load(plan + 1) * (height * width) + pixel)
    in_crop = pixel < height * width
    tl.store(target, _level(red / total), in_crop)
    tl.store(target + 1, _level(green / total), in_crop)
    tl.store(target + 2, _level(blue / total), in_crop)
