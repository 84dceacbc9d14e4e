"""Sequences of 31 slightly different frames of one image, after ImageNet-P's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from nslabels.vision.preprocessing import warp

FRAMES = 31
_SIDE = 224  # ImageNet-P's, which its distances in pixels are for
_STEP = torch.arange(FRAMES, dtype=torch.float32)
_FROM_MIDDLE = _STEP - FRAMES // 2


def sequence(image: Tensor, kind: str, rng: np.random.Generator) -> Tensor:
    """Return the frames, uint8 (31, 3, s, s), of a square uint8 (3, s, s) image."""
    frames = KINDS[kind](image.float().expand(FRAMES, -1, -1, -1), rng)
    return frames.round().clamp(0, 255).to(torch.uint8)


def flips(label_ids: np.ndarray, kind: str) -> np.ndarray:
    """Return whether each later frame's class changed: from the clean frame for noise, else from the one before."""
    changed: np.ndarray = label_ids[1:] != (label_ids[0] if "noise" in kind else label_ids[:-1])
    return changed


def _noise(x: Tensor, rng: np.random.Generator) -> Tensor:
    noise = torch.from_numpy(rng.standard_normal(x.shape, np.float32)) * 0.03 * 255
    noise[0] = 0
    return x + noise


def _affine(
    x: Tensor, degrees: Tensor | float = 0.0, zoom: Tensor | float = 1.0, shift: Tensor | float = 0.0
) -> Tensor:
    angle = torch.deg2rad(degrees + torch.zeros(FRAMES))
    cos = angle.cos() / zoom
    sin = angle.sin() / zoom
    zero = torch.zeros(FRAMES)
    return warp(x, torch.stack([cos, -sin, zero + shift, sin, cos, zero], 1).view(-1, 2, 3), x.shape[-1])


def _blur(x: Tensor, _: np.random.Generator) -> Tensor:
    return torch.stack([gaussian_blur(x[0], [9, 9], [0.25 + 0.035 * step]) for step in range(FRAMES)])


KINDS: dict[str, Callable[[Tensor, np.random.Generator], Tensor]] = {
    "noise": _noise,
    "shift": lambda x, _: _affine(x, shift=_FROM_MIDDLE * 2 / _SIDE),
    "rotation": lambda x, _: _affine(x, degrees=_FROM_MIDDLE),
    "scale": lambda x, _: _affine(x, zoom=1 + _STEP / 100),
    "brightness": lambda x, _: x + (_FROM_MIDDLE * 0.02 * 255).view(-1, 1, 1, 1),
    "blur": _blur,
}
