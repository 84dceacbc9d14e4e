"""The decoding policy: what picture a file's bytes stand for. It needs no torch."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nslabels.errors import first_line

EXTENSIONS = frozenset(
    [
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".heif",
        ".jfif",
        ".jp2",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".mpo",
        ".pgm",
        ".png",
        ".pnm",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    ]
)
# Pillow knows more, but some of those hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_END_OF_JPEG = b"\xff\xd9"


class Unusable(Exception):
    """A file that can't serve as an image. The message is its reason in `failures`."""


@dataclass(frozen=True, slots=True)
class Facts:
    """What `add` learns of an image once, so that later reads need not look again."""

    width: int  # upright
    height: int
    plain: bool  # a whole, upright YCbCr JPEG: the only kind that nvJPEG is trusted with
    white: float  # for samples deeper than 8 bits, the top of the smallest usual range that holds them; else 0


def content_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def examine(data: bytes) -> Facts:
    """Check that `data` is a whole image, or raise `Unusable`."""
    with _opened(data) as image:
        # A JPEG that ends properly is spared the decoding, which would be most of the cost of `add`.
        whole_jpeg = image.format == "JPEG" and data.endswith(_END_OF_JPEG)
        if not whole_jpeg:
            image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
        plain = whole_jpeg and orientation == 1 and _is_ycbcr(image)
        return Facts(width, height, plain, _white(image) if _is_deep(image) else 0)


def decode(data: bytes, white: float = 0, shrink: int = 1) -> Image.Image:
    """The image in RGB as a viewer shows it: upright, first frame, transparency over white.

    Samples deeper than 8 bits are scaled so that `white` is 255. A JPEG comes back up to `shrink` times smaller,
    which skips most of its decoding.
    """
    with _opened(data) as opened:
        if shrink > 1:
            opened.draft(None, (opened.width // shrink, opened.height // shrink))
        ImageOps.exif_transpose(opened, in_place=True)
        image: Image.Image = opened
        if _is_deep(image):
            levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / (white or _white(image)))
            image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise Unusable("not an image in a format that can be read" if data else "the file is empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Unusable(f"can't be decoded: {first_line(error)}") from None


def _is_ycbcr(jpeg: Image.Image) -> bool:
    components = [layer[0] for layer in getattr(jpeg, "layer", [])]
    return components == [1, 2, 3] and jpeg.info.get("adobe_transform", 1) == 1


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _white(image: Image.Image) -> float:
    brightest = float(np.nan_to_num(np.asarray(image), posinf=0).max())
    return next((white for white in _WHITES if brightest <= white), brightest)
