"""One Triton kernel that resizes and crops images of different sizes. `Preprocessing.crop` is its reference.

That takes a few launches for each size of image, which on a fast GPU cost more than decoding them.
"""

import math

import torch
import triton
import triton.language as tl

from nslabels.vision.preprocessing import Preprocessing

_BLOCK = 256  # output pixels for each program


def crop_into(out: torch.Tensor, images: dict[int, torch.Tensor], view: Preprocessing) -> None:
    """Put uint8 (h, w, 3) images, all of which `view.covers`, in their rows of a channels-last (n, 3, *size)."""
    rows = []
    for row, image in images.items():
        resized = view.resized(*image.shape[:2])
        rows.append((image.data_ptr(), row, *image.shape[:2], *image.stride(), *resized, *view.corner(resized)))
    plans = torch.tensor(rows).to(out.device)
    grid = len(rows), math.ceil(math.prod(view.size) / _BLOCK)
    _crop[grid](plans, out, *view.size, view.interpolation == "bicubic", _BLOCK)


@triton.jit
def _weight(distance: tl.tensor, cubic: tl.constexpr) -> tl.tensor:
    d = tl.abs(distance)
    if cubic:
        weight = tl.where(d < 1, 1 + d * d * (1.5 * d - 2.5), 2 - d * (4 - d * (2.5 - 0.5 * d)))
        weight = tl.where(d < 2, weight, 0.0)
    else:
        weight = tl.maximum(1 - d, 0.0)
    return weight


@triton.jit
def _window(place: tl.tensor, have: tl.tensor, want: tl.tensor, cubic: tl.constexpr):  # type: ignore[no-untyped-def]
    """Along one axis: each output's centre in the source, its first tap, the filter's stretch, and how many taps."""
    scale = have.to(tl.float32) / want.to(tl.float32)
    stretch = tl.maximum(scale, 1.0)
    reach = stretch * 2 if cubic else stretch
    centre = (place.to(tl.float32) + 0.5) * scale
    return centre, tl.floor(centre - reach + 0.5).to(tl.int32), stretch, (2 * reach).to(tl.int32) + 1


@triton.jit
def _crop(
    plans: tl.tensor,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    cubic: tl.constexpr,
    block: tl.constexpr,
) -> None:
    plan, pixel = plans + 11 * tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    source, rows, columns = tl.load(plan).to(tl.pointer_type(tl.uint8)), tl.load(plan + 2), tl.load(plan + 3)
    down, across, deeper = tl.load(plan + 4), tl.load(plan + 5), tl.load(plan + 6)
    centre_y, first_y, stretch_y, taps_y = _window(pixel // width + tl.load(plan + 9), rows, tl.load(plan + 7), cubic)
    centre_x, first_x, stretch_x, taps_x = _window(
        pixel % width + tl.load(plan + 10), columns, tl.load(plan + 8), cubic
    )

    channel = tl.arange(0, 4)[None, :]
    sums, total = tl.zeros([block, 4], tl.float32), tl.zeros([block], tl.float32)
    for tap_y in range(taps_y):
        y = first_y + tap_y
        weight_y = tl.where((y >= 0) & (y < rows), _weight((y + 0.5 - centre_y) / stretch_y, cubic), 0.0)
        for tap_x in range(taps_x):
            x = first_x + tap_x
            weight = (
                tl.where((x >= 0) & (x < columns), _weight((x + 0.5 - centre_x) / stretch_x, cubic), 0.0) * weight_y
            )
            places = (y * down + x * across)[:, None] + channel * deeper
            sums += weight[:, None] * tl.load(source + places, (weight != 0)[:, None] & (channel < 3), 0)
            total += weight
    levels = tl.minimum(tl.maximum(sums / total[:, None] + 0.5, 0.0), 255.0).to(tl.uint8)
    places = (tl.load(plan + 1) * (height * width) + pixel)[:, None] * 3 + channel
    tl.store(out + places, levels, (pixel < height * width)[:, None] & (channel < 3))
