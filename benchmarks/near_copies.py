"""How many altered copies of test images are kept out, how many distinct images are flagged, and what that costs."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageEnhance

import nslabels
from benchmarks.common import empty_folder, link, photos_in


def _scaled(image: Image.Image, factor: float, method: Image.Resampling) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), method)


# Each edit, and the JPEG quality that it is saved at, if it is not saved as PNG.
EDITS: dict[str, tuple[Callable[[Image.Image], Image.Image], int | None]] = {
    "enlarged 1.5x": (lambda image: _scaled(image, 1.5, Image.Resampling.BICUBIC), None),
    "reduced to 0.75x": (lambda image: _scaled(image, 0.75, Image.Resampling.BILINEAR), None),
    "halved": (lambda image: _scaled(image, 0.5, Image.Resampling.LANCZOS), None),
    "enlarged 1.3x, nearest": (lambda image: _scaled(image, 1.3, Image.Resampling.NEAREST), None),
    "10% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.1), None),
    "30% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.3), None),
    "quality 60": (lambda image: image, 60),
    "1.25x, 15% brighter, quality 60": (
        lambda image: ImageEnhance.Brightness(_scaled(image, 1.25, Image.Resampling.BICUBIC)).enhance(1.15),
        60,
    ),
}
_FLAGGED = """
SELECT parse_filename(parse_dirpath(path)) AS folder, count(*) AS images, count_if(excluded = 'near-copy') AS flagged
FROM images WHERE split = 'unlabeled' GROUP BY ALL ORDER BY min(id)
"""


def _cpu_seconds(command: Callable[[], object]) -> float:
    started = time.process_time()
    command()
    return time.process_time() - started


def main(
    data: Annotated[Path, typer.Argument(help="A folder of distinct images, such as Fashion-MNIST as PNG files.")],
    test: Annotated[int, typer.Option(help="How many to hold out: at most half.")] = 5000,
    pool: int = 10_000,
    copies: Annotated[int, typer.Option(help="How many test images to copy with each edit.")] = 200,
    teacher: Annotated[str | None, typer.Option(help="Also time `infer` with this model.")] = None,
    seed: int = 0,
) -> None:
    files = list(np.random.default_rng(seed).permutation(np.array(photos_in(data.resolve()))))
    held_out = files[: min(test, len(files) // 2)]
    distinct = files[len(held_out) :][:pool]
    with empty_folder():
        link(held_out, Path("test/any"))
        link(distinct, Path("pool/distinct"))
        for name, (edit, quality) in EDITS.items():
            Path("copies", name).mkdir(parents=True)
            for number, file in enumerate(held_out[:copies]):
                edited = edit(Image.open(file).convert("RGB"))
                edited.save(f"copies/{name}/{number}.{'jpg' if quality else 'png'}", quality=quality, compress_level=1)

        nslabels.add("test", as_="test")
        alone = _cpu_seconds(lambda: nslabels.add("pool", store="alone.db"))
        searching = _cpu_seconds(lambda: nslabels.add("pool")) - alone
        inferring = _cpu_seconds(lambda: nslabels.infer(teacher=teacher)) if teacher else None
        nslabels.add("copies")
        print(f"{len(held_out):,} test images")
        for row in nslabels.sql(_FLAGGED).to_pylist():
            print(f"  {row['folder']}: {(row['flagged'] or 0) / row['images']:.2%} of {row['images']:,} flagged")
        print(f"The search adds {1000 * searching / len(distinct):.2f} ms of CPU time to `add` for each image, once.")
        if inferring:
            print(f"That is {searching / inferring:.1%} of the CPU time of one `infer`, which itself does no search.")


if __name__ == "__main__":
    typer.run(main)
