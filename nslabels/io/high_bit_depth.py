"""Images with more than 8 bits a sample, which Pillow would clip to white or truncate to black."""

import io
import logging
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from nslabels.limits import BadImage, check_bytes, check_pixels

_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG"

for _library in ("imagecodecs", "tifffile"):  # they remark on harmless oddities, on stderr
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class HighBitDepthImage:
    """The samples of an image with more than 8 bits for each, before they are scaled."""

    format: str
    samples: NDArray[Any]  # (h, w, 1 to 4): grey or RGB, then any alpha
    orientation: int = 1
    inverted: bool = False  # 0 is white

    @property
    def kind(self) -> str:
        """Its format and type of sample. Within a source, images of one kind share one scale."""
        floating = "floating-point " if self.samples.dtype.kind == "f" else ""
        return f"{floating}{'grey' if self._colour.shape[2] == 1 else 'colour'} {self.format}"

    @property
    def white(self) -> float:
        """The top of the smallest usual range that holds the samples."""
        brightest = float(np.max(self._colour, where=np.isfinite(self._colour), initial=0))
        return next((white for white in _WHITES if brightest <= white), brightest)

    @property
    def _colour(self) -> NDArray[Any]:
        return self.samples[..., : 1 if self.samples.shape[2] < 3 else 3]

    def to_8_bits(self, white: float) -> Image.Image:
        opaque = 1 if self.samples.dtype.kind == "f" else np.iinfo(self.samples.dtype).max
        colours = self._colour.shape[2]
        bands = []
        for index in range(self.samples.shape[2]):
            levels = np.nan_to_num(self.samples[..., index].astype(np.float32), copy=False)
            levels *= 255 / (white if index < colours else opaque)
            band = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
            bands.append(Image.fromarray(255 - band if self.inverted and index < colours else band))
        image = Image.merge(("L", "LA", "RGB", "RGBA")[len(bands) - 1], bands)
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return image


def read_high_bit_depth(data: bytes) -> HighBitDepthImage | None:
    """Return the samples of a PNG or TIFF with more than 8 bits for each, and None for any other file."""
    if data.startswith(_TIFF):
        return _read_tiff(data)
    if data.startswith(_PNG) and data[24:25] == b"\x10":
        import imagecodecs

        check_pixels(*struct.unpack(">II", data[16:24]))
        return HighBitDepthImage("PNG", np.atleast_3d(imagecodecs.png_decode(data)))
    return None


def _read_tiff(data: bytes) -> HighBitDepthImage | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        model = tifffile.PHOTOMETRIC
        grey = page.photometric in (model.MINISBLACK, model.MINISWHITE)
        alpha = any(page.extrasamples[-1:])
        bands = page.samplesperpixel - alpha
        # Plain pages are a document, of which a viewer shows the first. These formats say that they are one image.
        if tiff.is_shaped or tiff.is_imagej or tiff.is_ome:
            bands *= tiff.series[0].size // page.size
        if bands > (1 if grey else 4 if page.photometric == model.SEPARATED else 3):
            raise BadImage(
                f"it has {bands} bands, and only grey and RGB images can be used: export the bands that matter"
            )
        if page.bitspersample <= 8 or not (grey or page.photometric == model.RGB):
            return None
        check_pixels(page.imagewidth, page.imagelength)
        check_bytes(page.nbytes)
        samples = page.asarray(maxworkers=1)
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else np.atleast_3d(samples)
        orientation = int(page.tags.valueof("Orientation", 1))
        return HighBitDepthImage("TIFF", samples, orientation, page.photometric == model.MINISWHITE)
