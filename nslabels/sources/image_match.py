"""Telling from pixels alone whether two files are the same picture, resized, brightened or saved again.

A grey thumbnail finds candidates cheaply. `is_same_picture` then judges a pair by what is left of their difference once
size and tone have been matched: of a copy only rounding and JPEG noise, and of a look-alike its own detail.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from nslabels.io.decode import decode
from nslabels.limits import BadImage

if TYPE_CHECKING:
    from nslabels.store.reader import File

Pixels = NDArray[np.float32]
Box = tuple[float, float, float, float]

THUMBNAIL_SIDE = 16
_DECODED_FOR_THUMBNAIL = 32  # px of the shorter side, at least
_FAINT = 8.0  # grey levels from a thumbnail's darkest to its brightest
_COMPARED_SIDE = 128
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SATURATED = 250
_MAX_GAIN = 2.5

# The root mean square of the difference, in grey levels, may be this much plus a share of the picture's fine detail.
_NOISE = 2.5  # about what JPEG at quality 60 leaves in a tiny image
_NOISE_PER_DETAIL = 0.025  # resampling leaves more where there are edges
_MAX_SHARE_OF_DETAIL = 0.4  # or any two patches of sea would pass
_MAX_PEAK = 8  # times that allowance, at any one spot: more is a small object or a defect in the same scene
_MAX_COLOUR_SHIFT = 8.0  # levels, in any sixteenth of the picture


def thumbnail(data: bytes, size: tuple[int, int], whites: Mapping[str, float]) -> NDArray[np.uint8]:
    """Return a flat, square, grey thumbnail, stretched from 0 to 255 unless it is faint.

    A file that can't be decoded, and so can't be trained on, gets a blank one, which matches nothing.
    """
    try:
        image, box = _decoded(data, size, whites, _DECODED_FOR_THUMBNAIL)
    except BadImage:
        return np.zeros(THUMBNAIL_SIDE**2, np.uint8)
    grey = np.asarray(image.convert("F").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, box)).ravel()
    grey = grey - grey.min()
    return np.asarray(grey * (255 / max(grey.max(), _FAINT)) + 0.5, np.uint8)


def is_faint(thumbnails: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return which of (n, d) thumbnails have so little contrast that JPEG noise can drown their pattern."""
    return np.asarray(thumbnails.max(1) < 255)


def standardised(thumbnails: NDArray[np.uint8]) -> Pixels:
    """Return (n, d) thumbnails as vectors whose dot product is their correlation. A blank one's is 0."""
    centred = thumbnails - thumbnails.mean(1, keepdims=True, dtype=np.float32)
    vectors: Pixels = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-3)
    return vectors


@dataclass(frozen=True)
class Picture:
    """A file, decoded at no more than the size that a comparison needs."""

    file: "File"
    image: Image.Image
    box: Box

    @classmethod
    def of(cls, file: "File") -> "Picture":
        """Raises `BadImage`."""
        return cls(file, *_decoded(file.data, (file.width, file.height), file.whites, 2 * _COMPARED_SIDE))

    @property
    def size(self) -> tuple[int, int]:
        return self.file.width, self.file.height

    def pixels(self, size: tuple[int, int]) -> Pixels:
        return np.asarray(self.image.resize(size, Image.Resampling.BICUBIC, self.box), np.float32)


def is_same_picture(first: Picture, second: Picture) -> bool:
    return _differ_by_noise(first, second) or _repeats_as(first, second) or _repeats_as(second, first)


def _decoded(data: bytes, size: tuple[int, int], whites: Mapping[str, float], side: int) -> tuple[Image.Image, Box]:
    """Return the image, reduced to no less than `side`, and the box in it that leaves out a padded last pixel."""
    shrink = next((factor for factor in (8, 4, 2) if min(size) >= factor * side), 1)
    image = decode(data, whites, shrink)
    return image, (0, 0, min(image.width, size[0] / shrink), min(image.height, size[1] / shrink))


def _differ_by_noise(first: Picture, second: Picture) -> bool:
    width, height = np.minimum(np.minimum(first.size, second.size), _COMPARED_SIDE).tolist()
    pair = [first.pixels((width, height)), second.pixels((width, height))]
    if any(np.array_equal(pixels[..., 0], pixels[..., 2]) for pixels in pair):  # one may be the other in grey
        pair = [(pixels @ _LUMA)[..., None] for pixels in pair]
    darker, brighter = sorted(pair, key=np.mean)
    fitted = _fit_tone(darker, brighter, resized=first.size != second.size)
    if fitted is None:
        return False

    # Halving the size removes most JPEG noise, and most of what one resampling filter does differently from another.
    half = max(1, width // 2), max(1, height // 2)
    difference = fitted - brighter
    residual = _resized(_grey(difference), half)
    detail = _laplacian(_resized(_grey(brighter), half)).std()
    allowed = min(_NOISE + _NOISE_PER_DETAIL * detail, _MAX_SHARE_OF_DETAIL * detail)
    if residual.std() >= allowed or np.abs(residual).max() > _MAX_PEAK * allowed:
        return False
    colours = np.moveaxis(difference - _grey(difference)[..., None], 2, 0)
    return all(np.abs(_resized(colour, (4, 4))).max() <= _MAX_COLOUR_SHIFT for colour in colours)


def _fit_tone(darker: Pixels, brighter: Pixels, *, resized: bool) -> Pixels | None:
    """Return `darker` with the gain and offset, and if `resized` the sharpness, that bring it nearest to `brighter`."""
    terms = np.stack([darker, np.ones_like(darker), *([_laplacian(darker)] if resized else [])], axis=-1)
    unsaturated = brighter < _SATURATED
    known = terms[unsaturated].astype(np.float64)
    weights = np.linalg.lstsq(known.T @ known, known.T @ brighter[unsaturated])[0].astype(np.float32)
    return (terms @ weights).clip(0, 255) if 1 / _MAX_GAIN <= weights[0] <= _MAX_GAIN else None


def _repeats_as(source: Picture, copy: Picture) -> bool:
    """Return whether repeating an edit on `source` gives the very pixels of `copy`.

    This finds two edits that leave too much noise in a small image: nearest-neighbour resizing, and JPEG compression
    of a faint texture.
    """
    if source.image.size != source.size or copy.image.size != copy.size:
        return False
    if source.size != copy.size:
        repeated = source.image.resize(copy.size, Image.Resampling.NEAREST)
    elif copy.file.plain:
        saved = io.BytesIO()
        with JpegImagePlugin.JpegImageFile(io.BytesIO(copy.file.data)) as jpeg:
            source.image.save(saved, "JPEG", qtables=jpeg.quantization, subsampling=JpegImagePlugin.get_sampling(jpeg))
        repeated = decode(saved.getvalue(), {})
    else:
        return False
    return bool(np.abs(np.asarray(repeated, np.int16) - np.asarray(copy.image)).max() <= 1)


def _grey(pixels: Pixels) -> Pixels:
    return pixels @ _LUMA if pixels.shape[2] == 3 else pixels[..., 0]


def _resized(plane: Pixels, size: tuple[int, int]) -> Pixels:
    return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))


def _laplacian(pixels: Pixels) -> Pixels:
    """Return each pixel's four neighbours less four times itself, with the edges repeated."""
    rows = np.concatenate([pixels[:1], pixels, pixels[-1:]])
    columns = np.concatenate([pixels[:, :1], pixels, pixels[:, -1:]], axis=1)
    neighbours: Pixels = rows[:-2] + rows[2:] + columns[:, :-2] + columns[:, 2:]
    return neighbours - 4 * pixels
