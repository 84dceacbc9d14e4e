"""What `infer --embeddings` finds in a pool that has foreign photos and altered copies of held-out images."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageEnhance, ImageOps

import nslabels
from benchmarks.accuracy import split
from benchmarks.common import command, empty_folder, photos_in

CLAUSE = "distance <= (SELECT quantile_cont(distance, 0.95) FROM latest WHERE split = 'val')"
_KEPT = """
SELECT parse_filename(parse_dirpath(i.path)) AS folder, count(*) AS images,
       count(*) FILTER (excluded = 'near-copy') AS near_copies, count(m.id) AS selected
FROM images i LEFT JOIN manifest m USING (id) WHERE split = 'unlabeled' GROUP BY ALL ORDER BY 1
"""


def plant(foreign: list[Path], copies: list[Path], side: int) -> None:
    """Foreign photos get the pool's size, so that nothing but their content gives them away."""
    for folder in ("foreign", "resized", "jpeg", "brighter"):
        Path("extra", folder).mkdir(parents=True)
    for number, file in enumerate(foreign):
        ImageOps.fit(Image.open(file).convert("RGB"), (side, side)).save(f"extra/foreign/{number}.jpg")
    for number, file in enumerate(copies):
        image = Image.open(file)
        image.resize((side * 3 // 2,) * 2).save(f"extra/resized/{number}.png")
        image.save(f"extra/jpeg/{number}.jpg", quality=60)
        ImageEnhance.Brightness(image).enhance(1.1).save(f"extra/brighter/{number}.png")


def main(
    data: Annotated[Path, typer.Argument(help="One sub-folder for each class, such as EuroSAT RGB.")],
    photos: Annotated[Path, typer.Argument(help="Photos of other things, such as Imagenette.")],
    seed: int = 0,
) -> None:
    data, others, rng = data.resolve(), np.array(photos_in(photos)), np.random.default_rng(seed)
    with empty_folder():
        split(data, labels=10, pool=700, tail=1, seed=seed)
        pool, held_out = photos_in(Path("pool")), np.array(photos_in(Path("test")))
        foreign = rng.permutation(others)[: len(pool) * 3 // 7]
        plant(list(foreign), list(rng.permutation(held_out)[:200]), Image.open(pool[0]).width)
        for folder, role in (("train", "labeled"), ("val", "val"), ("test", "test")):
            command("add", folder, "--as", role)
        command("add", "pool")
        command("add", "extra")
        command("train", "--model", "resnet18.a1_in1k", "--seed", seed)
        command("infer", "--embeddings")
        for predicate in (CLAUSE, CLAUSE.replace("distance <=", "conf >=").replace("distance, 0.95", "conf, 0.05")):
            command("query", predicate)
            print(predicate)
            for row in nslabels.sql(_KEPT).to_pylist():
                total, twins = row["images"], row["near_copies"]
                removed = 1 - row["selected"] / max(total - twins, 1)
                print(f"  {row['folder']}: {total:,} images, {twins / total:.1%} near-copies; removes {removed:.1%}")


if __name__ == "__main__":
    typer.run(main)
