"""The most that nslabels takes. Past these it refuses at once, before memory runs out."""

from nslabels.errors import require

MOST_PIXELS = 250_000_000  # in one image
MOST_BYTES = 1 << 30  # in one image's file, and in its samples if they are deeper than 8 bits
MOST_CLASSES = 100_000


def check_classes(count: int, owner: str) -> None:
    require(
        count <= MOST_CLASSES,
        f"{owner} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Check that the labels are class names.",
    )
