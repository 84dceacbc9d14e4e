"""Self-contained HTML pages of images, on which a person can mark corrections."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.errors import counted, require
from nslabels.inspection.tiles import Tile, content_key, correction_of
from nslabels.io import cells
from nslabels.options.base import Location
from nslabels.relations import catalog
from nslabels.store import tables
from nslabels.store.images import GONE, Images

MARK = "made by nslabels"
_MAX_CORRECTIONS_SHOWN = 300
_MAX_CORRECTIONS_KNOWN = 50_000


@dataclass(frozen=True, kw_only=True)
class Strip:
    """A titled row of a gallery."""

    title: str
    ids: list[int]
    badges: list[str] | None = None  # a few words on each tile
    predictions: list[tuple[str, float]] | None = None  # labels and confidences to show in place of the iteration's


@dataclass(frozen=True, kw_only=True)
class Group:
    """What a gallery shows at one time. The link `#images=KEY` leads to it."""

    key: str
    title: str
    section: str = ""  # its heading in the picker
    strips: list[Strip]


def read_corrections(images: Images) -> pa.Table:
    """Return the images that people have labelled or rejected, the newest first."""
    where = f"(human_label IS NOT NULL OR rejected) AND split <> '{GONE}'"
    rows = images.read(["hash", "split", "human_label", "rejected", "corrected_at"], where)
    return rows.sort_by([("corrected_at", "descending"), ("id", "ascending")])


def corrections_group(corrections: pa.Table) -> list[Group]:
    """Return the group that lists the newest of `read_corrections`, or no group if there are none."""
    if not len(corrections):
        return []
    ids = corrections["id"][:_MAX_CORRECTIONS_SHOWN].to_pylist()
    which = "The newest first" if len(ids) == len(corrections) else f"The newest {len(ids):,}"
    strip = Strip(title=f"{which}. To take one back, open it and withdraw its correction.", ids=ids)
    return [Group(key="corrections", title=f"Corrections ({len(corrections):,})", strips=[strip])]


def ids_in(groups: list[Group]) -> tables.Ids:
    """Return the images that these groups show, each once and in the order in which they first appear."""
    ids = dict.fromkeys(image for group in groups for strip in group.strips for image in strip.ids)
    return np.fromiter(ids, np.int64)


def render(
    template: str, images: Images, tiles: list[Tile], groups: list[Group], corrections: pa.Table, **context: Any
) -> str:
    """Return a page. `context` goes to its template, with the gallery's data."""
    store = images.store
    classes = catalog.classes(store)["label"].to_pylist()
    classes = [name for name in classes if store.class_changes.current(name) == name]
    path_cells = _cells([tile.path for tile in tiles])
    recent = corrections.slice(0, _MAX_CORRECTIONS_KNOWN).to_pylist()
    gallery = {
        # A browser keeps marks for each store, and drops those that a page of a later version shows to be applied.
        "store": f"{store.header.uuid} {store.path}",
        "version": images.version,
        "corrections": {content_key(row): correction_of(row) for row in recent},
        "classes": [{"name": name, "cell": cell} for name, cell in zip(classes, _cells(classes), strict=True)],
        "tiles": {tile.id: tile.as_json() | {"cell": cell} for tile, cell in zip(tiles, path_cells, strict=True)},
        "groups": list(map(asdict, groups)),
    }
    page = templates().get_template(template)
    return page.render(mark=MARK, gallery=gallery, store=store, corrected=len(corrections), **context)


def templates(*packages: str) -> jinja2.Environment:
    """Return the templates in the `page` folders of this package and of `packages`."""
    loaders = [jinja2.PackageLoader(package, "page") for package in (*packages, "nslabels.inspection")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["counted"] = counted
    environment.filters["percent"] = lambda value: "" if value is None else f"{value:.1%}"
    return environment


def _cells(texts: list[str]) -> list[str]:
    """Return texts as a spreadsheet would leave them alone."""
    return list(cells.guarded(pa.array(texts, pa.string()), cells.RISKS).to_pylist())


def check_destination(out: Location | None, suffixes: tuple[str, ...]) -> Path | None:
    """Return where to write a page or a picture: a new file, or one that we wrote before."""
    if out is None:
        return None
    path = fs.output_path(out, None)
    require(path.suffix.lower() in suffixes, f"--out must end in {' or '.join(suffixes)}, and {out} does not.")
    require(not path.exists() or _is_ours(path), f"{out} exists and is not ours to replace. Choose another --out.")
    return path


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(512)
