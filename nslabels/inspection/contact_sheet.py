"""Contact sheets: some images with their labels, as HTML or PNG."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from nslabels.inspection import gallery
from nslabels.inspection.gallery import Tile, make_tiles
from nslabels.notebook import framed
from nslabels.progress import Reporter
from nslabels.store.images import Images
from nslabels.store.records import Iteration

SUFFIXES = (".html", ".png")
_SIDE, _GAP, _LINE = 144, 8, 15


@dataclass(frozen=True, kw_only=True)
class Sheet:
    title: str
    iteration: int | None
    matches: int  # of which `images` are shown
    images: pa.Table
    path: str | None
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return framed(self.html)


def make_sheet(
    images: Images,
    iteration: Iteration | None,
    rows: pa.Table,
    badges: list[str] | None,
    title: str,
    matches: int,
    out: Path | None,
    reporter: Reporter,
) -> Sheet:
    ids = rows["id"].to_numpy()
    tiles = make_tiles(images, ids, iteration, 2 * _SIDE, reporter)
    caption = f"{len(ids):,} of {matches:,} images"
    if iteration:
        caption += f", with their labels in iteration {iteration.number}"
    groups = [gallery.Group(title="", strips=[gallery.Strip(title="", ids=ids.tolist(), badges=badges)])]
    html = gallery.render("sheet.html", images.store, tiles, groups, title=title, caption=caption)
    if out and out.suffix.lower() == ".png":
        info = PngImagePlugin.PngInfo()
        info.add_text("Software", gallery.MARK)
        _picture(tiles, badges, f"{title}: {caption}").save(out, pnginfo=info)
    elif out:
        out.write_text(html, encoding="utf-8")
    return Sheet(
        title=title,
        iteration=iteration.number if iteration else None,
        matches=matches,
        images=rows,
        path=str(out) if out else None,
        html=html,
    )


def _picture(tiles: list[Tile], badges: list[str] | None, heading: str) -> Image.Image:
    from matplotlib.font_manager import findfont  # slow to import; its DejaVu covers more than Pillow's own font

    font = ImageFont.truetype(findfont("DejaVu Sans"), 11)
    columns = max(4, min(len(tiles), 10))
    width, height, top = _SIDE + _GAP, _SIDE + 3 * _LINE + _GAP, _LINE + 2 * _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, top + math.ceil(len(tiles) / columns) * height), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), _fitted(heading, font, sheet.width - 2 * _GAP), "black", font)
    for number, tile in enumerate(tiles):
        x, y = _GAP + number % columns * width, top + number // columns * height
        picture = Image.open(io.BytesIO(tile.thumbnail)) if tile.thumbnail else Image.new("RGB", (1, 1), "#ddd")
        sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), color="#f2f2f2"), (x, y))
        lines = [
            tile.true_label or "" if tile.conf is None else f"{tile.conf:.2f} {tile.label}",
            " → ".join(spell.label for spell in tile.history[-3:])
            if len(tile.history) > 1
            else "never flipped" * bool(tile.history),
            tile.problem or (badges[number] if badges else Path(tile.path).name),
        ]
        for index, text in enumerate(lines):
            draw.text(
                (x, y + _SIDE + 2 + index * _LINE), _fitted(text, font, _SIDE), "#666" if index else "black", font
            )
    return sheet


def _fitted(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    text = " ".join(text.split())[:400]
    while font.getlength(text) > width:
        text = text[:-2] + "…"
    return text
