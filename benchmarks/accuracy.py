"""`nslabels run` on a few labels of a labelled dataset, through the public commands."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageOps

from benchmarks.common import command, empty_folder, link, photos_in


def split(data: Path, labels: int, pool: int, tail: float, seed: int, val: int = 100, test: int = 500) -> None:
    """Link train/, val/, test/ and a flat pool/. The test images are the same for every seed."""
    classes = sorted(path for path in data.iterdir() if path.is_dir())
    fixed, drawn = np.random.default_rng(100), np.random.default_rng(seed)
    unlabelled: list[Path] = []
    for rank, folder in zip(fixed.permutation(len(classes)), classes, strict=True):
        files = fixed.permutation(np.array(photos_in(folder)))
        rest, held = np.split(files, [len(files) - test])
        train, checked, rest = np.split(drawn.permutation(rest), [labels, labels + val])
        for name, chosen in (("train", train), ("val", checked), ("test", held)):
            link(chosen, Path(name, folder.name))
        unlabelled += list(rest[: int(pool * tail ** (-rank / (len(classes) - 1)))])
    link(unlabelled, Path("pool"))


def add_foreign(photos: Path, share: float, seed: int) -> None:
    """Make that share of the pool other photos, cut to the size of its own."""
    ours = photos_in(Path("pool"))
    size, count = Image.open(ours[0]).size, round(len(ours) * share / (1 - share))
    for number, path in enumerate(np.random.default_rng(seed).permutation(np.array(photos_in(photos)))[:count]):
        ImageOps.fit(Image.open(path).convert("RGB"), size).save(f"pool/foreign{number}.jpg", quality=95)


def main(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="One sub-folder for each class, such as EuroSAT RGB.")],
    labels: Annotated[int, typer.Option(help="Labelled images in each class.")] = 10,
    pool: Annotated[int, typer.Option(help="Pool images in the largest class.")] = 800,
    val: Annotated[int, typer.Option(help="Val images in each class.")] = 100,
    test: Annotated[int, typer.Option(help="Test images in each class.")] = 500,
    test_data: Annotated[Path | None, typer.Option(help="The dataset's own test folder, to use instead.")] = None,
    tuning: Annotated[bool, typer.Option(help="Leave the test images out, so that the verdict is on val.")] = False,
    tail: Annotated[float, typer.Option(help="The pool's largest class over its smallest.")] = 1,
    foreign: Annotated[Path | None, typer.Option(help="Photos with which to make up 30% of the pool.")] = None,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A new folder in which to leave the store.")] = None,
) -> None:
    """Any other options go to `run`."""
    data, test_data, foreign = data.resolve(), test_data and test_data.resolve(), foreign and foreign.resolve()
    with empty_folder(keep):
        split(data, labels, pool, tail, seed, val, 0 if test_data else test)
        if foreign:
            add_foreign(foreign, 0.3, seed)
        sources = {"labeled": "train", "val": val and "val", "test": not tuning and (test_data or "test")}
        for role, folder in (sources | {"unlabeled": "pool"}).items():
            if folder:
                command("add", folder, "--as", role)
        result = command("run", "--seed", seed, *context.args)

    for score in result["models"]:
        print(f"{score['name']}: {score['accuracy']:.1%} on {result['images']:,} {result['split']} images")
    for pair in result["comparisons"]:
        low, high = (100 * end for end in pair["interval"])
        print(f"over {pair['baseline']}: {100 * pair['difference']:+.1f} points ({low:+.1f} to {high:+.1f})")
    print(f"{result['verdict']}; " + ", ".join(f"{stage} {took:.0f} s" for stage, took in result["seconds"].items()))


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
