"""Tiles: what a page needs to show one image, with its thumbnail, its labels and what people have said of it."""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.progress import Reporter
from nslabels.store import tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Iteration
from nslabels.threads import cores, map_ahead

REJECTED = ""  # as a correction, where any other text is a class
_PAGE_PIXELS = 60_000_000  # in all the thumbnails of a page, which then take about 6 MB
_MIN_SIDE = 128
_MAX_SIDE = 640
_MAX_STRETCH = 2  # a wide or tall thumbnail may be this many times as long as a square one
_GUESSES = 10  # one for each digit key
_FILES_AT_ONCE = 16


class Stint(NamedTuple):
    """Consecutive iterations that gave an image one label."""

    first: int
    last: int
    label: str
    conf: float  # in the last of them


@dataclass(frozen=True, kw_only=True)
class Tile:
    """One image of a page."""

    id: int
    content: str  # equal for copies
    path: str
    url: str | None  # of the original, if that is a file on this machine
    split: str
    label: str | None  # this and the next two are from the iteration shown
    conf: float | None
    guesses: list[tuple[str, float]]
    true_label: str | None
    correction: str | None  # the class that a person gave it, or `REJECTED`
    history: list[Stint]
    thumbnail: bytes | None  # WebP
    problem: str | None  # why there is none

    def as_json(self) -> dict[str, Any]:
        picture = self.thumbnail and f"data:image/webp;base64,{base64.b64encode(self.thumbnail).decode()}"
        return vars(self) | {"thumbnail": picture}


def content_key(row: dict[str, Any]) -> str:
    """Return what an image has in common with its copies alone, from its `id` and `hash`."""
    return str(row["hash"][:16] if row["hash"] else row["id"])


def correction_of(row: dict[str, Any]) -> str | None:
    """Return a tile's `correction`, from its image's `human_label` and `rejected`."""
    return REJECTED if row["rejected"] else row["human_label"]


def make_tiles(images: Images, ids: tables.Ids, shown: Iteration | None, reporter: Reporter) -> list[Tile]:
    """Return tiles in the order of `ids`. The fewer they are, the larger their thumbnails."""
    side = int(np.clip(math.sqrt(_PAGE_PIXELS / max(len(ids), 1)), _MIN_SIDE, _MAX_SIDE))
    reader = ImageReader(images)

    def make(start: int) -> list[tuple[bytes | None, str | None]]:
        return [make_thumbnail(file, side) for file in reader.read(ids[start : start + _FILES_AT_ONCE])]

    thumbnails: list[tuple[bytes | None, str | None]] = []
    for some in map_ahead(make, range(0, len(ids), _FILES_AT_ONCE), min(cores(), 8)):
        thumbnails += some
        reporter.advance("Making thumbnails", len(thumbnails), len(ids))
    rows = images.by_id.take(ids, ["id", "hash", "blobs", "split", "true_label", "human_label", "rejected"]).to_pylist()
    paths = images.paths(ids).to_pylist()
    return [
        Tile(
            id=row["id"],
            content=content_key(row),
            path=path,
            url=Path(path).as_uri() if row["blobs"] is None and Path(path).is_absolute() else None,
            split=row["split"],
            label=guesses[0][0] if guesses else None,
            conf=guesses[0][1] if guesses else None,
            guesses=guesses,
            true_label=row["true_label"],
            correction=correction_of(row),
            history=history,
            thumbnail=thumbnail,
            problem=problem,
        )
        for row, path, guesses, history, (thumbnail, problem) in zip(
            rows, paths, _guesses(images, ids, shown), _histories(images, ids), thumbnails, strict=True
        )
    ]


def make_thumbnail(file: File | Failure, side: int) -> tuple[bytes | None, str | None]:
    """Return a WebP with about the area of a square of this side, or else the reason why there is none."""
    if isinstance(file, Failure):
        return None, file.reason
    scale = min(side / math.sqrt(file.width * file.height), _MAX_STRETCH * side / max(file.width, file.height), 1)
    size = (max(1, round(scale * file.width)), max(1, round(scale * file.height)))
    shrink = next(n for n in (8, 4, 2, 1) if n * scale <= 1)
    try:
        image = decode.decode(file.data, file.whites, shrink)
    except BadImage as error:
        return None, str(error)
    image = image.resize(size, Image.Resampling.BICUBIC)
    image.info.clear()
    buffer = io.BytesIO()
    # A small image will be enlarged, and every artefact with it.
    image.save(buffer, "WEBP", quality=70 if max(image.size) > 64 else 90, method=1)
    return buffer.getvalue(), None


def _guesses(images: Images, ids: tables.Ids, iteration: Iteration | None) -> list[list[tuple[str, float]]]:
    """Return each image's likeliest classes with their probabilities, or none if the iteration lacks it."""
    if iteration is None:
        return [[] for _ in ids]
    classes = images.store.classes(iteration.classes)
    rows = tables.ById(open_labels(images.store, iteration)).take(ids, ["top_ids", "top_probs"]).to_pylist()
    pairs = (list(zip(row["top_ids"] or [], row["top_probs"] or [], strict=True)) for row in rows)
    return [[(classes[label_id], round(prob, 3)) for label_id, prob in top[:_GUESSES]] for top in pairs]


def _histories(images: Images, ids: tables.Ids) -> list[list[Stint]]:
    store = images.store
    histories: list[list[Stint]] = [[] for _ in ids]
    for iteration in store.complete_iterations():
        classes = store.classes(iteration.classes)
        rows = tables.ById(open_labels(store, iteration)).take(ids, ["label_id", "conf"])
        for history, label_id, conf in zip(histories, *rows.to_pydict().values(), strict=True):
            if label_id is not None:
                label = classes[label_id]
                first = history.pop().first if history and history[-1].label == label else iteration.number
                history.append(Stint(first, iteration.number, label, round(conf, 3)))
    return histories
