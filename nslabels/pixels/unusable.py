"""Why a file is refused."""

from nslabels.limits import MOST_BYTES, MOST_PIXELS


class Unusable(Exception):
    """A file that can't serve as an image. The message is its reason in `failures`."""


def check_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise Unusable(f"it takes {size:,} bytes, and the limit is {MOST_BYTES:,}")


def check_pixels(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Unusable(f"it has {width:,} x {height:,} pixels, and the limit is {MOST_PIXELS:,}")
