"""How well a backbone's features tell foreign images, with a few labels a class and no val split."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageOps

import nslabels
from benchmarks.common import empty_folder, link, photos_in
from nslabels.selection.distance import Distances
from nslabels.store import Store, features
from nslabels.store.images import Images


def main(
    data: Annotated[Path, typer.Argument(help="One sub-folder for each class.")],
    photos: Annotated[Path, typer.Argument(help="Images of other things. They make 30% of the pool.")],
    labels: Annotated[int, typer.Option(help="For each class.")] = 4,
    pool: int = 700,
    model: str | None = None,
    seed: int = 0,
) -> None:
    rng = np.random.default_rng(seed)
    files = list(rng.permutation(np.array(photos_in(data))))
    others = rng.permutation(np.array(photos_in(photos)))
    classes = {file.parent.name for file in files}
    labeled = {name: [file for file in files if file.parent.name == name][:labels] for name in classes}
    taken = {file for some in labeled.values() for file in some}
    true = [file for file in files if file not in taken][:pool]
    with empty_folder():
        for name, some in labeled.items():
            link(some, Path("train", name))
        link(true, Path("pool"))
        Path("foreign").mkdir()
        size = Image.open(true[0]).size  # so that nothing but their content gives them away
        for number, file in enumerate(others[: len(true) * 3 // 7]):
            ImageOps.fit(Image.open(file).convert("RGB"), size).save(f"foreign/{number}.jpg")
        nslabels.add("train", as_="labeled")
        nslabels.add("pool")
        nslabels.add("foreign")
        nslabels.embed(model=model)

        images = Images(Store.open())
        ids = images.ids("selectable")
        planted = np.array([Path(path).parent.name == "foreign" for path in images.paths(ids).to_pylist()])
        distances = Distances(images, features.tables_of(images.store)[0])
        removed = distances.foreign(ids)
        print(
            f"Removed {removed[planted].mean():.1%} of foreign images and {removed[~planted].mean():.1%} of the rest."
        )
        print(f"With no foreign image in the pool, removed {distances.foreign(ids[~planted]).mean():.1%}.")


if __name__ == "__main__":
    typer.run(main)
