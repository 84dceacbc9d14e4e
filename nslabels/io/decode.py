"""The decoding policy: what picture a file's bytes stand for. It needs no torch."""

import io
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from nslabels.errors import first_line
from nslabels.io.high_bit_depth import HighBitDepthImage, read_high_bit_depth
from nslabels.limits import MAX_PIXELS, BadImage, check_pixels

# Pillow knows more, but some of those hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
_END_OF_JPEG = b"\xff\xd9"
_JPEG_SCAN = b"\xff\xda"
_JPEG_FRAMES = (b"\xff\xc0", b"\xff\xc2")  # baseline and progressive
_JPEG_TABLES = (b"\xff\xc4", b"\xff\xdb", b"\xff\xdd", b"\xff\xe0", b"\xff\xfe")  # with JFIF's header, and comments

# Pillow's own guard would warn of a 100-megapixel photo.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True, slots=True)
class Facts:
    """What `add` learns of an image once, so that later reads need not look again."""

    width: int  # upright
    height: int
    plain: bool = False  # a whole, upright YCbCr JPEG: the only kind that nvJPEG is trusted with
    depth: tuple[str, float] | None = None  # for more than 8 bits a sample: its kind, and the white that it needs


def content_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def examine(data: bytes, *, load: bool = True) -> Facts:
    """Check that `data` is a whole image, or raise `BadImage`. Without `load`, only its header is checked."""
    if facts := _bare_jpeg(data):
        return facts
    with _opened(data) as image:
        if isinstance(image, HighBitDepthImage):
            return Facts(*_upright(image.samples.shape[1::-1], image.orientation), depth=(image.kind, image.white))
        # A JPEG that ends properly is spared the decoding, which would be most of the cost of `add`.
        whole_jpeg = image.format == "JPEG" and data.endswith(_END_OF_JPEG)
        if load and not whole_jpeg:
            image.load()
        elif image.format == "PNG" and "exif" not in image.info:  # looking further would decode it
            return Facts(*image.size)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Facts(*_upright(image.size, orientation), whole_jpeg and orientation == 1 and _is_ycbcr(image))


def _bare_jpeg(data: bytes) -> Facts | None:
    """Return the facts of a whole colour JPEG that has no metadata, and None for any other file.

    Pillow takes ten times as long over such a header, which would be most of the cost of adding small files.
    """
    if not (data.startswith(b"\xff\xd8") and data.endswith(_END_OF_JPEG)):
        return None
    frame = b""
    start = 2
    while (marker := data[start : start + 2]) != _JPEG_SCAN:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if marker in _JPEG_FRAMES:
            frame = data[start + 4 : end]
        elif marker not in _JPEG_TABLES:
            return None
        start = end
    if len(frame) != 15 or frame[0] != 8 or frame[5] != 3 or frame[6::3] != b"\1\2\3":  # 8 bits of Y, Cb and Cr
        return None
    height, width = struct.unpack_from(">HH", frame, 1)
    return Facts(width, height, plain=True) if 0 < width * height <= MAX_PIXELS else None


def decode(data: bytes, whites: Mapping[str, float], shrink: int = 1) -> Image.Image:
    """Return the image in RGB as a viewer shows it: upright, first frame, transparency over white.

    `whites` is its source's scale for each kind of high-bit-depth image. It comes back `shrink` times smaller,
    which for a JPEG skips most of the decoding.
    """
    with _opened(data) as opened:
        if isinstance(opened, HighBitDepthImage):
            image = opened.to_8_bits(whites.get(opened.kind) or opened.white)
        else:
            image = opened
        if shrink > 1 and image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink))):
            shrink = 1
        ImageOps.exif_transpose(image, in_place=True)
        image = _to_rgb(image)
        return image.reduce(shrink) if shrink > 1 else image


def as_viewed(image: Image.Image, whites: Mapping[str, float]) -> Image.Image:
    """Return what `decode` gives for the file of an image that is already open. That image stays as it is."""
    try:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            format = image.format
            image = ImageOps.exif_transpose(image)
            image.format = format
        if deep := _as_deep(image):
            image = deep.to_8_bits(whites.get(deep.kind) or deep.white)
        image.load()
        return image if image.mode == "RGB" and not image.has_transparency_data else _to_rgb(image)
    except (OSError, ValueError) as error:
        raise BadImage(f"can't be decoded: {first_line(error)}") from None


def _as_deep(image: Image.Image) -> HighBitDepthImage | None:
    is_deep = image.mode.startswith(("I", "F"))
    return HighBitDepthImage(str(image.format), np.atleast_3d(np.asarray(image))) if is_deep else None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks mean little without their profile. RGB values are taken as they are, as timm takes them.
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            return ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image | HighBitDepthImage]:
    try:
        if deep := read_high_bit_depth(data):
            yield deep
            return
        heic = data[4:12] in _HEIC_BRANDS and b"avif" not in data[8:32]
        with Image.open(io.BytesIO(data), formats=_heic_formats() if heic else _FORMATS) as image:
            check_pixels(*image.size)
            yield _as_deep(image) or image
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("not an image in a format that can be read" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise BadImage(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # the decoders raise many kinds
        raise BadImage(f"can't be decoded: {first_line(error)}") from None


@cache
def _heic_formats() -> tuple[str]:
    try:
        import pi_heif
    except ImportError:
        raise BadImage("HEIC needs the extra `heic`: install nslabels[heic], or run `pip install pi-heif`") from None
    pi_heif.register_heif_opener()
    return ("HEIF",)


def _upright(size: tuple[int, ...], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else (size[0], size[1])


def _is_ycbcr(jpeg: Image.Image) -> bool:
    components = [layer[0] for layer in getattr(jpeg, "layer", [])]
    return components == [1, 2, 3] and jpeg.info.get("adobe_transform", 1) == 1
