"""Self-contained HTML pages, and writing a view to a file without overwriting anything else."""

import base64
import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from PIL import Image

from nslabels.errors import require
from nslabels.io import cells, decode
from nslabels.limits import BadImage
from nslabels.options.base import Location
from nslabels.progress import Reporter
from nslabels.relations import catalog
from nslabels.store import Store, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Iteration
from nslabels.threads import cores, map_ahead

MARK = "made by nslabels"


@dataclass(frozen=True, kw_only=True)
class Strip:
    """A row of a gallery."""

    title: str
    ids: list[int]
    badges: list[str] | None = None  # a few words on each tile


@dataclass(frozen=True, kw_only=True)
class Group:
    """What a gallery shows at one time."""

    title: str
    strips: list[Strip]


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


def render(template: str, store: Store, tiles: list[Tile], groups: list[Group], **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nslabels.inspection", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["percent"] = lambda value: "" if value is None else f"{value:.1%}"
    classes = catalog.classes(store)["label"].to_pylist()
    paths = _cells([tile.path for tile in tiles])
    gallery = {
        "classes": [{"name": name, "cell": cell} for name, cell in zip(classes, _cells(classes), strict=True)],
        "tiles": {tile.id: _as_json(tile) | {"cell": cell} for tile, cell in zip(tiles, paths, strict=True)},
        "groups": list(map(asdict, groups)),
    }
    return environment.get_template(template).render(mark=MARK, gallery=gallery, store=store, **context)


def _cells(texts: list[str]) -> list[str]:
    return list(cells.guarded(pa.array(texts, pa.string()), cells.RISKS).to_pylist())


def _as_json(tile: Tile) -> dict[str, Any]:
    picture = tile.thumbnail and f"data:image/webp;base64,{base64.b64encode(tile.thumbnail).decode()}"
    history = [[spell.first, spell.last, spell.label, round(spell.conf, 3)] for spell in tile.history]
    return vars(tile) | {"thumbnail": picture, "history": history}


def check_destination(out: Location | None, suffixes: tuple[str, ...]) -> Path | None:
    """A new file, or a view that we wrote before."""
    if out is None:
        return None
    path = Path(out).expanduser().resolve()
    require(path.suffix.lower() in suffixes, f"--out must end in {' or '.join(suffixes)}, and {out} does not.")
    require(path.parent.is_dir(), f"The folder {path.parent} does not exist. Make it, or choose another --out.")
    if path.exists():
        with path.open("rb") as file:
            require(MARK.encode() in file.read(512), f"{out} exists and is not ours to replace. Choose another --out.")
    return path


_AT_ONCE = 16


def make_tiles(images: Images, ids: tables.Ids, shown: Iteration | None, side: int, reporter: Reporter) -> list[Tile]:
    """Tiles at most `side` pixels across, in the order of `ids`."""
    files, made = ImageReader(images), list[tuple[bytes | None, str | None]]()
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
        image = decode.decode(file.data, file.whites, shrink)
    except BadImage as error:
        return None, str(error)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.info.clear()
    buffer = io.BytesIO()
    # A small image will be enlarged, and every artefact with it.
    image.save(buffer, "WEBP", quality=70 if max(image.size) > 64 else 90, method=1)
    return buffer.getvalue(), None


def _histories(
    images: Images, ids: tables.Ids, shown: Iteration | None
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
            if shown and number == shown.number:
                current[row] = label, confs[row]
    return histories, current
