"""When a file is saved again its content hash changes. What was decided about the picture must follow it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from nslabels.io.decode import decode
from nslabels.limits import BadImage
from nslabels.store import decisions, tables
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader
from nslabels.threads import cores, map_ahead

Row = Mapping[str, Any]  # of the `images` table

_SIDE = 8  # pixels, in a thumbnail
_MAX_DIFFERENCE = 2.0  # mean levels between thumbnails: what encoding again changes
_MIN_CORRELATION = 0.98  # or else they must have one pattern, as after a change of brightness
_READ_AT_ONCE = 64


class Resave(NamedTuple):
    old: Row
    new: Row
    read: Callable[[], bytes]  # the new content


def thumbnail(data: bytes, width: int, height: int) -> bytes | None:
    """Return a picture's RGB pixels at 8 by 8, which resizing or encoding it again hardly changes."""
    try:
        image = decode(data, {}, shrink=8 if min(width, height) >= 64 * _SIDE else 1)
    except BadImage:
        return None
    return image.resize((_SIDE, _SIDE), Image.Resampling.BOX).tobytes()


def thumbnails(images: Images, ids: tables.Ids) -> pa.Array:
    """Return the thumbnail of each of these images, or null if it can't be read."""
    reader = ImageReader(images)

    def read(some: tables.Ids) -> list[bytes | None]:
        files = reader.read(some)
        return [thumbnail(file.data, file.width, file.height) if isinstance(file, File) else None for file in files]

    chunks = [ids[start : start + _READ_AT_ONCE] for start in range(0, len(ids), _READ_AT_ONCE)]
    return pa.array([each for chunk in map_ahead(read, chunks, min(cores(), 16)) for each in chunk], pa.binary())


def same_picture(first: bytes | None, second: bytes | None) -> bool:
    """Return whether two thumbnails show one picture, perhaps turned or mirrored."""
    if first is None or second is None:
        return False
    a, b = (np.frombuffer(pixels, np.uint8).reshape(_SIDE, _SIDE, 3).astype(float) for pixels in (first, second))
    views = [np.rot90(side, turns) for side in (b, b[::-1]) for turns in range(4)]
    return any(
        np.abs(a - view).mean() <= _MAX_DIFFERENCE or _correlation(a, view) >= _MIN_CORRELATION for view in views
    )


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    # Each channel is centred apart, or any two pictures of one colour would correlate.
    a = a - a.mean((0, 1))
    b = b - b.mean((0, 1))
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))


def carried_decisions(images: Images, resaves: list[Resave]) -> tuple[pa.Table, int]:
    """Return the decisions to record for the new contents, and how many labels are left behind.

    Being held out, retired or rejected always carries over, as that is the safe side. A label carries over unless the
    file now shows another picture.
    """
    if not resaves:
        return decisions.SCHEMA.empty_table(), 0
    old = images.with_copies(np.array([resave.old["id"] for resave in resaves]), [])
    standing = decisions.in_force(decisions.about(images, old))
    hashes = pc.coalesce(standing["hash"], old["hash"].take(pc.index_in(standing["id"], old["id"])))
    by_hash: dict[str, list[dict[str, Any]]] = {}
    for digest, decision in zip(hashes.to_pylist(), standing.to_pylist(), strict=True):
        by_hash.setdefault(digest, []).append(decision)

    carried: list[dict[str, Any]] = []
    left_behind = 0
    for resave in resaves:
        following = _following(by_hash.get(resave.old["hash"], []), resave)
        carried += [decision | {"id": resave.new["id"], "hash": resave.new["hash"]} for decision in following]
        has_label = any(decision["action"] == decisions.LABEL for decision in following)
        left_behind += resave.old["human_label"] is not None and not has_label
    return decisions.repeating(pa.Table.from_pylist(carried, decisions.SCHEMA)), left_behind


def _following(standing: list[dict[str, Any]], resave: Resave) -> list[dict[str, Any]]:
    """Return those of the old content's decisions that hold for the new."""
    labels = [decision for decision in standing if decision["action"] == decisions.LABEL]
    actions = {decisions.RETIRE}
    if labels and _shows_same_picture(labels, resave):
        actions.update(decisions.CORRECTIONS)
    elif resave.old["rejected"]:
        actions.add(decisions.REJECT)
    # A mere copy of a held-out image does not join its split.
    held = [row for row in standing if row["action"] == decisions.HOLD_OUT and row["value"] == resave.old["split"]]
    return held + [decision for decision in standing if decision["action"] in actions]


def _shows_same_picture(labels: list[dict[str, Any]], resave: Resave) -> bool:
    old, new, read = resave
    before = next(filter(None, (label["thumbnail"] for label in labels)), None)
    if before is None:
        return (old["width"], old["height"]) == (new["width"], new["height"])
    try:
        return same_picture(before, thumbnail(read(), new["width"], new["height"]))
    except BadImage:
        return False
