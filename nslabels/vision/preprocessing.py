"""How a model sees an image: timm's evaluation geometry, to the pixel, and its normalisation."""

import math
from dataclasses import dataclass

import numpy as np
import timm.data
import torch
from PIL import Image
from timm.layers import to_2tuple
from torch import nn
from torch.nn import functional

from nslabels.errors import require

# A `crop_mode` of our own: timm's `center`, but an odd margin is rounded down, as transformers does it. timm reads
# it as `center`, which is at most one pixel away.
CENTER_FLOOR = "center_floor"
LONGEST_RESIZE = 16  # times the crop


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The fields are timm's data config."""

    input_size: tuple[int, int, int]  # channels, height, width
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str

    @classmethod
    def of(cls, network: nn.Module) -> "Preprocessing":
        """Return a timm network's own preprocessing, at the size and with the channels that it was built for."""
        config = timm.data.resolve_input_data_config(network)
        channels = config["input_size"][0]
        interpolation = config["interpolation"]
        require(channels in (1, 3), f"The model takes {channels} channels; only RGB and grey models are supported.")
        require(
            interpolation in ("bilinear", "bicubic"),
            f"The model asks for {interpolation} resizing; only bilinear and bicubic are supported.",
        )
        return cls(
            input_size=tuple(config["input_size"]),
            interpolation=interpolation,
            mean=tuple(config["mean"]),
            std=tuple(config["std"]),
            crop_pct=config["crop_pct"],
            crop_mode=config["crop_mode"],
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.input_size[1:]

    @property
    def geometry(self) -> tuple[object, ...]:
        """Return all that `crop` depends on."""
        border = self.mean if self.crop_mode == "border" else None
        return self.size, self.interpolation, float(self.crop_pct), self.crop_mode, border

    @property
    def scale_size(self) -> tuple[int, int]:
        """The height and width that a whole image is scaled to cover, to fit in or to fill, by the `crop_mode`."""
        return math.floor(self.size[0] / self.crop_pct), math.floor(self.size[1] / self.crop_pct)

    @property
    def fill(self) -> list[int]:
        """The colour around an image that is smaller than the crop."""
        return [round(255 * value) for value in (self.mean if self.crop_mode == "border" else (0,))]

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Return the size that a whole image is scaled to before the centre crop, with timm's rounding."""
        rows, columns = self.scale_size
        if self.crop_mode == "squash":
            return rows, columns
        if self.crop_mode != "border" and rows == columns:
            long = int(rows * max(height, width) / min(height, width))
            return (rows, long) if height <= width else (long, rows)
        ratio = (max if self.crop_mode == "border" else min)(height / rows, width / columns)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def corner(self, resized: tuple[int, int]) -> tuple[int, int]:
        """Return where the crop starts in the resized image."""
        rounding = math.floor if self.crop_mode == CENTER_FLOOR else round
        top = rounding((resized[0] - self.size[0]) / 2)
        left = rounding((resized[1] - self.size[1]) / 2)
        return max(0, top), max(0, left)

    def covers(self, height: int, width: int) -> bool:
        """Return whether such an image's crop is a plain part of it, once resized: not padded, nor a sliver."""
        rows, columns = self.resized(height, width)
        return self.size[0] <= rows <= LONGEST_RESIZE * self.size[0] and (
            self.size[1] <= columns <= LONGEST_RESIZE * self.size[1]
        )

    def crop(self, images: torch.Tensor) -> torch.Tensor:
        """Resize and crop uint8 (n, 3, h, w) to uint8 (n, 3, *size), antialiased as Pillow does it.

        `onnx_graph.crop_graph` does the same in an exported model, so change the two together.
        """
        resized = self.resized(images.shape[2], images.shape[3])
        for axis, side in enumerate(self.size, 2):
            if (excess := resized[axis - 2] / (side * LONGEST_RESIZE)) > 2:
                # A sliver would be blown up to gigabytes, nearly all of it to be cropped away.
                keep = math.ceil(images.shape[axis] / excess)
                images = images.narrow(axis, (images.shape[axis] - keep) // 2, keep)
                resized = self.resized(images.shape[2], images.shape[3])
        if resized != images.shape[2:]:
            # Only the CPU has a kernel for uint8.
            source = images if images.is_cpu else images.float()
            images = functional.interpolate(source, resized, mode=self.interpolation, antialias=True)
        top, left = self.corner(resized)
        images = images[:, :, top : top + self.size[0], left : left + self.size[1]]
        if images.is_floating_point():
            images = images.round().clamp_(0, 255).to(torch.uint8)
        return images if images.shape[2:] == self.size else self._padded(images)

    def crop_one(self, image: Image.Image) -> torch.Tensor:
        """Return the crop of one decoded RGB image, as uint8 (3, *size)."""
        return self.crop(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None])[0]

    def _padded(self, images: torch.Tensor) -> torch.Tensor:
        fill = images.new_tensor(self.fill).view(1, -1, 1, 1)
        canvas = fill.expand(len(images), 3, *self.size).clone()
        height, width = images.shape[2:]
        top = (self.size[0] - height) // 2
        left = (self.size[1] - width) // 2
        canvas[:, :, top : top + height, left : left + width] = images
        return canvas


def warp(x: torch.Tensor, matrices: torch.Tensor, size: int | tuple[int, int]) -> torch.Tensor:
    """Resample (n, 3, h, w) by (n, 2, 3) matrices from the output's coordinates to the input's, both -1 to 1.

    `size` is the output's side, or its height and width.
    """
    # The coordinates of the pixels' centres.
    rows, columns = ((torch.arange(side, device=x.device) * 2 + 1) / side - 1 for side in to_2tuple(size))
    across, down, offset = matrices[:, None, None].unbind(-1)
    grid = across * columns[:, None] + (down * rows[:, None, None] + offset)
    return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def luma(rgb: torch.Tensor) -> torch.Tensor:
    """Turn (n, 3, h, w) to grey (n, 1, h, w), by Pillow's weights."""
    return 0.299 * rgb[:, :1] + 0.587 * rgb[:, 1:2] + 0.114 * rgb[:, 2:]


class Normalize(nn.Module):
    """This turns RGB on the 0 to 255 scale into what the model expects."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.grey = preprocessing.input_size[0] == 1
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(-1, 1, 1)))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.grey:
            pixels = luma(pixels)
        return ((pixels - self.mean) * self.scale).contiguous(memory_format=torch.channels_last)
