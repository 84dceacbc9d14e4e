"""The most that nslabels takes. Past these it refuses at once, before memory runs out."""

from nslabels.errors import require

MAX_PIXELS = 250_000_000  # in one image
MAX_BYTES = 1 << 30  # in one image's file, and in its samples if they are deeper than 8 bits
MAX_CLASSES = 100_000


def check_classes(count: int, owner: str) -> None:
    require(
        count <= MAX_CLASSES,
        f"{owner} has {count:,} classes, and the limit is {MAX_CLASSES:,}. Check that the labels are class names.",
    )


class BadImage(Exception):
    """A file that can't serve as an image. The message is its reason in `failures`."""


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise BadImage(f"it takes {size:,} bytes, and the limit is {MAX_BYTES:,}")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}")
