"""Contact sheets: some images with their labels, as HTML or PNG."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from nslabels import fs
from nslabels.errors import counted
from nslabels.inspection import gallery
from nslabels.inspection.tiles import REJECTED, Tile, make_tiles
from nslabels.notebook import framed
from nslabels.progress import Reporter
from nslabels.store.images import Images
from nslabels.store.records import Iteration

SUFFIXES = (".html", ".png")
# The PNG's layout, in pixels.
_SIDE = 144
_GAP = 8
_LINE = 15


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """A contact sheet. In a notebook it displays itself."""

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
    """Return a sheet of the images whose `id` is in `rows`, and write it to `out`."""
    caption = f"{len(rows):,} of {counted(matches, 'image')}"
    if iteration:
        caption += f", as labelled in iteration {iteration.number}"
    strip = gallery.Strip(title="", ids=rows["id"].to_pylist(), badges=badges)
    corrections = gallery.read_corrections(images)
    groups = [gallery.Group(key="matches", title=f"Matches ({len(rows):,})", strips=[strip])]
    groups += gallery.corrections_group(corrections)
    tiles = make_tiles(images, gallery.ids_in(groups), iteration, reporter)
    html = gallery.render("sheet.html", images, tiles, groups, corrections, title=title, caption=caption)
    if out and out.suffix.lower() == ".png":
        fs.write(str(out), _png(tiles[: len(rows)], badges, f"{title}: {caption}"))
    elif out:
        fs.write(str(out), html.encode())
    return Sheet(
        title=title,
        iteration=iteration.number if iteration else None,
        matches=matches,
        images=rows,
        path=str(out) if out else None,
        html=html,
    )


def _png(tiles: list[Tile], badges: list[str] | None, heading: str) -> bytes:
    from matplotlib.font_manager import findfont  # slow to import; its DejaVu covers more than Pillow's own font

    font = ImageFont.truetype(findfont("DejaVu Sans"), 11)
    columns = max(4, min(len(tiles), 10))
    width = _SIDE + _GAP
    height = _SIDE + 3 * _LINE + _GAP
    top = _LINE + 2 * _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, top + math.ceil(len(tiles) / columns) * height), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), _fitted(heading, font, sheet.width - 2 * _GAP), "black", font)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        x = _GAP + column * width
        y = top + row * height
        sheet.paste(_square(tile), (x, y))
        for line, text in enumerate(_caption(tile, badges[number] if badges else Path(tile.path).name)):
            draw.text((x, y + _SIDE + 2 + line * _LINE), _fitted(text, font, _SIDE), "#666" if line else "black", font)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", gallery.MARK)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def _square(tile: Tile) -> Image.Image:
    """Return a thumbnail in the middle of a square, at least a pixel across however thin it is."""
    square = Image.new("RGB", (_SIDE, _SIDE), "#f2f2f2")
    if tile.thumbnail:
        picture = Image.open(io.BytesIO(tile.thumbnail))
        width, height = (max(1, round(side * _SIDE / max(picture.size))) for side in picture.size)
        square.paste(picture.resize((width, height)), ((_SIDE - width) // 2, (_SIDE - height) // 2))
    return square


def _caption(tile: Tile, badge: str) -> list[str]:
    label = tile.true_label or "" if tile.conf is None else f"{tile.conf:.2f} {tile.label}"
    if tile.correction is not None:
        history = "rejected" if tile.correction == REJECTED else f"corrected to {tile.correction}"
    elif len(tile.history) == 1:
        history = "never flipped"
    else:
        history = " → ".join(stint.label for stint in tile.history[-3:])
    return [label, history, tile.problem or badge]


def _fitted(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """Return text that fits the width. It is cut in the middle, since long names often start alike."""
    text = " ".join(text.split())
    fitted = text
    kept = min(len(text), width) // 2
    while font.getlength(fitted) > width:
        kept -= 1
        fitted = f"{text[:kept]}…{text[-kept:]}"
    return fitted
