"""Self-contained HTML pages, and writing a view to a file without overwriting anything else."""

import base64
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa

from nslabels.errors import require
from nslabels.exchange import cells
from nslabels.inspection.tiles import Tile
from nslabels.relations import catalog
from nslabels.store import Location, Store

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
