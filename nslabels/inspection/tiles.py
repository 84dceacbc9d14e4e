"""Images as a gallery shows them: a thumbnail by the one decoding policy, and each image's labels over time."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from nslabels import pixels
from nslabels.pixels.unusable import Unusable
from nslabels.progress import Reporter
from nslabels.store import tables
from nslabels.store.failures import Failure
from nslabels.store.files import File, Files
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration
from nslabels.threads import cores, map_ahead

_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class Spell:
    """Consecutive iterations that gave an image one label."""

    first: int
    last: int
    label: str
    conf: float  # in the last of them


@dataclass(frozen=True, kw_only=True)
class Tile:
    id: int
    path: str
    split: str
    label: str | None  # in the iteration shown
    conf: float | None
    true_label: str | None
    correction: str | None  # what a person has said of it
    history: list[Spell]
    thumbnail: bytes | None  # WebP
    problem: str | None  # why there is none


def make_tiles(images: Images, ids: tables.Ids, shown: Iteration, side: int, reporter: Reporter) -> list[Tile]:
    """Tiles at most `side` pixels across, in the order of `ids`."""
    files, made = Files(images), list[tuple[bytes | None, str | None]]()
    chunks = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    for some in map_ahead(
        lambda chunk: [_thumbnail(file, side) for file in files.read(chunk)], chunks, min(cores(), 8)
    ):
        made += some
        reporter.advance("Making thumbnails", len(made), len(ids))
    rows = images.by_id.take(ids, ["id", "split", "true_label", "human_label", "rejected"]).to_pylist()
    histories, current = _histories(images, ids, shown)
    return [
        Tile(
            id=row["id"],
            path=path,
            split=row["split"],
            label=label,
            conf=conf,
            true_label=row["true_label"],
            correction="rejected" if row["rejected"] else row["human_label"] and f"labelled {row['human_label']}",
            history=history,
            thumbnail=thumbnail,
            problem=problem,
        )
        for row, path, (label, conf), history, (thumbnail, problem) in zip(
            rows, images.paths(ids).to_pylist(), current, histories, made, strict=True
        )
    ]


def _thumbnail(file: File | Failure, side: int) -> tuple[bytes | None, str | None]:
    if isinstance(file, Failure):
        return None, file.reason
    shrink = next(
        n
        for n in (8, 4, 2, 1)
        if n == 1 or (n * side <= max(file.width, file.height) and n <= min(file.width, file.height))
    )
    try:
        image = pixels.decode(file.data, file.whites, shrink)
    except Unusable as error:
        return None, str(error)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.info.clear()
    buffer = io.BytesIO()
    # A small image will be enlarged, and every artefact with it.
    image.save(buffer, "WEBP", quality=70 if max(image.size) > 64 else 90, method=1)
    return buffer.getvalue(), None


def _histories(
    images: Images, ids: tables.Ids, shown: Iteration
) -> tuple[list[list[Spell]], list[tuple[str | None, float | None]]]:
    store = images.store
    histories: list[list[Spell]] = [[] for _ in ids]
    current: list[tuple[str | None, float | None]] = [(None, None)] * len(ids)
    for iteration in store.complete_iterations():
        classes, number = store.classes(iteration.classes), iteration.number
        rows = tables.ById(open_labels(store, iteration)).take(ids, ["label_id", "conf"])
        label_ids, confs = rows["label_id"].to_pylist(), rows["conf"].to_pylist()
        for row in np.flatnonzero(rows["conf"].is_valid()):
            history, label = histories[row], classes[label_ids[row]]
            first = history.pop().first if history and history[-1].label == label else number
            history.append(Spell(first=first, last=number, label=label, conf=confs[row]))
            if number == shown.number:
                current[row] = label, confs[row]
    return histories, current
