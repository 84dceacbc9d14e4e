"""One round of self-training through the public commands, scored on a test split."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.common import command, empty_folder, link, photos_in


def split(data: Path, labels: int, pool: int, tail: float, seed: int) -> None:
    """Link train/, val/, test/ and a flat pool/. The test images are the same for every seed."""
    classes = sorted(path for path in data.iterdir() if path.is_dir())
    fixed, drawn = np.random.default_rng(100), np.random.default_rng(seed)
    unlabelled: list[Path] = []
    for rank, folder in zip(fixed.permutation(len(classes)), classes, strict=True):
        files = fixed.permutation(np.array(photos_in(folder)))
        test, rest = files[-500:], drawn.permutation(files[:-500])
        train, val, rest = np.split(rest, [labels, labels + 100])
        for name, chosen in (("train", train), ("val", val), ("test", test)):
            link(chosen, Path(name, folder.name))
        unlabelled += list(rest[: int(pool * tail ** (-rank / (len(classes) - 1)))])
    link(unlabelled, Path("pool"))


def main(
    data: Annotated[Path, typer.Argument(help="One sub-folder for each class, such as EuroSAT RGB.")],
    labels: Annotated[int, typer.Option(help="Labelled images in each class.")] = 10,
    pool: Annotated[int, typer.Option(help="Pool images in the largest class.")] = 800,
    tail: Annotated[float, typer.Option(help="The pool's largest class over its smallest.")] = 1,
    balance: str = "130000",
    model: str = "resnet18.a1_in1k",
    control: Annotated[bool, typer.Option(help="Also train for the student's steps on the labels alone.")] = False,
    seed: int = 0,
    keep: Annotated[Path | None, typer.Option(help="A new folder in which to leave the store.")] = None,
) -> None:
    data = data.resolve()
    with empty_folder(keep):
        split(data, labels, pool, tail, seed)
        for folder, role in (("train", "labeled"), ("val", "val"), ("test", "test"), ("pool", "unlabeled")):
            command("add", folder, "--as", role)
        trained = [command("train", "--model", model, "--seed", seed)]
        command("infer")
        command("query", "conf > 0.3", "--balance", balance)
        trained.append(command("train", "manifest.lance", "--seed", seed))
        if control:
            recipe = trained[-1]["recipe"]
            length = ["--steps", recipe["steps"], "-b", recipe["batch_size"], "--lr", recipe["lr"]]
            trained.append(command("train", "--model", model, "--name", "control", "--seed", seed, *length))
        result = command("eval", *(run["name"] for run in trained), "--split", "test")

    for run, score in zip(trained, result["models"], strict=True):
        recipe = run["recipe"]
        print(
            f"{run['name']}: {score['accuracy']:.1%} on {result['images']:,} test images; {recipe['steps']} steps "
            f"of {recipe['batch_size']} at {recipe['img_size']} px in {run['seconds']:.0f} s"
        )
    for pair in result["comparisons"]:
        low, high = (100 * end for end in pair["interval"])
        print(
            f"{pair['model']} - {pair['baseline']}: {100 * pair['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"
        )


if __name__ == "__main__":
    typer.run(main)
