"""What the labelling page shows: its state, the images of a grid, and the pictures themselves."""

import io
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from nslabels.errors import NslabelsError, require
from nslabels.inspection.tiles import REJECTED, content_key, make_thumbnail
from nslabels.io import decode
from nslabels.label_page import saving
from nslabels.label_page.session import Session
from nslabels.limits import BadImage
from nslabels.sources.retire import matching_images
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, HELD_OUT, WITH_LABELS, Images
from nslabels.store.reader import File, ImageReader

Json = dict[str, Any]
GRID = 48  # images at a time
_GUESSES = 5
_QUEUE_HELD_OUT = 12
_RECENT = 30
_THUMBNAIL_SIDE = 256
_MAX_LOSSLESS = 1_000_000  # pixels: a larger PNG is slow to make
_MAX_JPEG_SIDE = 65_500


def state(session: Session, ids: list[int]) -> Json:
    """Return the classes, the figures and the queue, with the images `ids` as they are now."""
    is_busy = session.is_loading or session.is_behind  # read first, so that the snapshot is no older than this
    snapshot = session.snapshot
    sample = snapshot.sample
    held_out = [each for each in sample.ids if each not in session.skipped][:_QUEUE_HELD_OUT] if sample.fraction else []
    found = tiles(session, [*ids, *snapshot.queue, *held_out])

    def undecided(wanted: list[int]) -> list[Json]:
        return [found[each] for each in wanted if each in found and found[each]["label"] is None]

    return {
        "classes": [
            {"name": name, "labeled": snapshot.labeled[name], "val": snapshot.val[name]} for name in snapshot.classes
        ],
        "undecided": snapshot.undecided,
        "skipped": len(session.skipped),
        "accuracy": snapshot.accuracy and asdict(snapshot.accuracy),
        "val_fraction": sample.fraction,
        "why_no_val": sample.why_none,
        "queue": undecided(snapshot.queue),
        "held_out": undecided(held_out),
        "tiles": [found[each] for each in ids if each in found],
        "is_busy": is_busy,
        "is_loading": session.is_loading,
        "progress": (progress := session.progress) and asdict(progress),
        "problem": session.problem,
    }


def history(session: Session) -> list[Json]:
    """Return the newest decisions with their images, the oldest first, so that a new tab can undo them."""
    recent = saving.recent(session.images, _RECENT)[::-1]
    found = tiles(session, [each for decision in recent for each in decision.ids])
    return [
        {"decision": asdict(decision), "tiles": [found[each] for each in decision.ids]}
        for decision in recent
        if found.keys() >= set(decision.ids)
    ]


def tiles(session: Session, ids: list[int]) -> dict[int, Json]:
    """Return what the page needs of each image, by id. An image that is held out, or is to be, has no guesses."""
    images = session.images
    snapshot = session.snapshot
    wanted = np.fromiter(dict.fromkeys(ids), np.int64)
    columns = ["id", "root", "path", "hash", "split", "true_label", "human_label", "rejected"]
    rows = images.by_id.take(wanted, columns).filter(pc.field("split") != GONE)
    guesses = snapshot.fit.suggest(rows["id"].to_numpy(), top=_GUESSES) if snapshot.fit else [[]] * len(rows)
    reserved = set(snapshot.sample.ids)
    found = {}
    for row, path, top in zip(rows.to_pylist(), images.full_paths(rows).to_pylist(), guesses, strict=True):
        # The name of a pool image's folder is no label.
        label = row["human_label"] or (row["true_label"] if row["split"] in WITH_LABELS else None)
        is_blind = row["split"] in HELD_OUT or row["id"] in reserved
        found[row["id"]] = {
            "id": row["id"],
            "content": content_key(row),
            "path": path,
            "split": row["split"],
            "label": REJECTED if row["rejected"] else label,
            "guesses": [] if is_blind else [(name, round(float(probability), 3)) for name, probability in top],
            "thumbnail": f"thumbnail/{row['id']}",
        }
    return found


def grid(session: Session, kind: str, value: str, seen: list[int]) -> Json:
    """Return the next images of a grid after those that have been `seen`, and how many match if that is known."""
    images = session.images
    snapshot = session.snapshot
    matches = None
    reserved = 0
    issues = {}
    skip = {*seen, *snapshot.sample.ids}
    if kind == "suggested":
        require(snapshot.fit, session.problem or "There are no suggestions until the features are ready.")
        assert snapshot.fit is not None
        ids = snapshot.fit.suggested_as(value, 2 * GRID, skip=skip)
        ids = np.array([each for each, tile in tiles(session, ids.tolist()).items() if tile["label"] is None], np.int64)
    elif kind == "neighbours":
        require(value.isascii() and value.isdecimal() and int(value) < images.count, f"There is no image {value}.")
        held_out = images.unselectable.filter(pc.field("split").isin(HELD_OUT))["id"].to_numpy()
        with session.learner() as learner:
            ids = learner.neighbours(int(value), 2 * GRID + len(skip))
        ids = np.concatenate([[int(value)], ids])
        ids = ids[~np.isin(ids, held_out)]  # a bulk decision must not change their labels in passing
    elif kind == "labelled":
        ids = images.labeled().filter(pc.field("label") == value)["id"].to_numpy()
        matches = len(ids)
    elif kind == "where":
        ids = matching_images(images, (), value, f"split <> '{GONE}'")["id"].to_numpy()
        reserved = int(np.isin(ids, snapshot.sample.ids).sum())
        matches = len(ids) - reserved
    elif kind == "audit":
        with session.learner() as learner:
            table = learner.audit(images)
        ids = table["id"].to_numpy()
        issues = {row["id"]: (row["suggested"], row["score"]) for row in table.to_pylist()}
        matches = len(ids)
    else:
        raise NslabelsError(f"There is no view called {kind}.")

    ids = ids[~np.isin(ids, list(skip))]
    shown = tiles(session, ids[:GRID].tolist())
    for image in shown.keys() & issues.keys():
        shown[image]["doubt"] = issues[image]
    return {"tiles": list(shown.values()), "matches": matches, "reserved": reserved, "has_more": len(ids) > GRID}


def picture(images: Images, image: int) -> tuple[bytes, str]:
    """Return an image at full size and its media type, as a model sees it: upright, in RGB and with 8 bits."""
    file = _read(images, image)
    if file.plain:
        return file.data, "image/jpeg"
    try:
        decoded = decode.decode(file.data, file.whites)
    except BadImage as error:
        raise NslabelsError(f"This image {error}.") from None
    decoded.info.clear()
    buffer = io.BytesIO()
    if decoded.width * decoded.height <= _MAX_LOSSLESS or max(decoded.size) > _MAX_JPEG_SIDE:
        decoded.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue(), "image/png"
    decoded.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue(), "image/jpeg"


def thumbnail(images: Images, image: int) -> tuple[bytes, str]:
    data, problem = make_thumbnail(_read(images, image), _THUMBNAIL_SIDE)
    require(data, f"This image {problem}.")
    assert data is not None
    return data, "image/webp"


def _read(images: Images, image: int) -> File:
    require(image < images.count, f"There is no image {image}.")
    (file,) = ImageReader(images).read(np.array([image]))
    if isinstance(file, Failure):
        raise NslabelsError(f"This file {file.reason}.")
    return file
