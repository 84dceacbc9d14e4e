import platform
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.common import photos_in
from benchmarks.speed import cpu, host, images, rows, wide
from benchmarks.speed.loaders import DEVICE, GPU
from nslabels.threads import cores
from nslabels.vision.device import pick_precision

_IMAGES = [host.host, images.infer, images.others, images.train, images.small]
_ROWS = [rows.query, rows.drift, rows.correct, rows.exchange, rows.largest]
PARTS = {part.__name__: part for part in [*_IMAGES, *_ROWS, wide.startup, wide.wide]}
if not GPU:
    PARTS = cpu.PARTS | PARTS


def main(
    photos: Annotated[Path, typer.Argument(help="A folder of ImageNet-size JPEGs.")],
    parts: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(PARTS)}. Default: all.")] = None,
    scale: Annotated[float, typer.Option(help="Multiplies every size. At 1 it needs 20 GB in $TMPDIR.")] = 1.0,
) -> None:
    """Time nslabels and its peers on the same data, each in a fresh process, and print the ratios."""
    if unknown := set(parts or ()) - PARTS.keys():
        raise typer.BadParameter(f"There is no part {', '.join(unknown)}.")
    names = ["torch", "timm", "pylance", "duckdb", *([] if GPU else ["openvino"])]
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"{DEVICE} in {pick_precision('auto', DEVICE)}, {cores()} {platform.machine()} cores; {libraries}")
    for name in parts or PARTS:
        PARTS[name](photos_in(photos), scale)


typer.run(main)
