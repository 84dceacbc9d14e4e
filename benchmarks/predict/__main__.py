"""`python -m benchmarks.predict FOLDER`, where FOLDER has a sub-folder of photos for each class."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import torch
import typer
from PIL import Image

import nslabels
from benchmarks.agreement import total_variation
from benchmarks.common import empty_folder, link, photos_in, print_table
from benchmarks.predict import promise
from nslabels.exchange.export import ExportedModel
from nslabels.store import Store
from nslabels.vision import models, onnx_graph

MODELS = ["mobilenetv3_small_100.lamb_in1k", "resnet18.a1_in1k"]
PARTS = ["speed", "export", "promise"]
_SHARES = {"labeled": 12, "val": 10, "unlabeled": 25, "new": 20}  # photos of each class
_TIMED_PHOTOS = 1000


def add_photos(folder: Path) -> list[Path]:
    """Fill a store from the class folders, and return other photos, which it has never seen."""
    generator = np.random.default_rng(0)
    for each in sorted(filter(Path.is_dir, folder.iterdir())):
        photos = photos_in(each)
        shuffled = (photos[index] for index in generator.permutation(len(photos)))
        for part, count in _SHARES.items():
            link([photo for _, photo in zip(range(count), shuffled, strict=False)], Path(part, each.name))
    nslabels.add("labeled", as_="labeled")
    nslabels.add("val", as_="val")
    nslabels.add("unlabeled")
    return photos_in(Path("new"))


def seconds(*words: object, cache: str = "cache") -> float:
    """Return how long a command takes in a new process."""
    line = [sys.executable, "-m", "nslabels", *map(str, words)]
    start = time.perf_counter()
    subprocess.run(line, check=True, capture_output=True, env=os.environ | {"XDG_CACHE_HOME": os.path.abspath(cache)})
    return time.perf_counter() - start


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


@torch.no_grad()
def speed(name: str, folder: Path, photo: Path) -> None:
    classifier = models.load(Store(), name)
    print(f"\n{name} at {classifier.preprocessing.size[0]} px")
    rows = [["predict on one photo, from a cold start", f"{min(seconds('predict', photo) for _ in range(2)):.1f} s"]]

    photos = photos_in(folder)[:_TIMED_PHOTOS]
    link(photos, Path("many"))
    nslabels.add("many", store="many.db")
    path = Store().model_folder(name)
    # Neither finds the other's conversion of the model in its cache.
    for words in (
        ["infer", "--teacher", path, "--store", "many.db"],
        ["predict", "many", "--model", path, "--out", "many.csv"],
    ):
        rows.append([f"{words[0]} on {len(photos):,} photos", f"{seconds(*words, cache=words[0]):.1f} s"])

    model = nslabels.load_model(name)
    array = np.asarray(Image.open(photo).convert("RGB"))
    calls: dict[str, Callable[[], object]] = {
        "the network's forward pass alone": partial(
            classifier.network, torch.zeros(1, *classifier.preprocessing.input_size)
        ),
        f"a loaded model on an array of {array.shape[0]} x {array.shape[1]}": partial(model, array),
        "a loaded model on that photo's file": partial(model, photo),
    }
    print_table(["What", "Takes"], rows + [[what, f"{milliseconds(call):.1f} ms"] for what, call in calls.items()])


def exported(name: str, photos: list[Path]) -> list[list[str]]:
    """Return a row for the fp32 file and one for the int8 file. They are compared with the model on new photos."""
    expected = nslabels.load_model(name).probabilities(photos)
    confident = expected.max(1) >= 0.5
    size = models.load(Store(), name).preprocessing.size
    rows = []
    for kind in "fp32", "int8":
        try:
            result = nslabels.export(name, f"{name}-{kind}.onnx", int8=kind == "int8")
        except nslabels.NslabelsError as error:
            rows.append([name, str(error)])
            continue
        assert isinstance(result, ExportedModel)
        session = onnx_graph.runtime().InferenceSession(result.path)
        images = (np.asarray(Image.open(photo).convert("RGB"))[None] for photo in photos)
        probs = np.concatenate([session.run(None, {"images": image})[0] for image in images])
        changed = (probs.argmax(1) != expected.argmax(1))[confident]
        one_thread = onnx_graph.open_session(onnx.load(result.path))
        rows.append(
            [
                f"{name}, {size[0]} px",
                f"int8 in {result.int8.layers:.0%} of the layers" if result.int8 else kind,
                f"{result.bytes / 1e6:.1f}",
                f"{result.latency_ms:.1f}",
                f"{onnx_graph.latency_ms(one_thread, np.zeros((1, *size, 3), np.uint8)):.1f}",
                f"{total_variation(probs, expected).mean():.4f}",
                f"{changed.sum()} of {len(changed)}",
            ]
        )
    return rows


def main(
    folder: Path,
    model: Annotated[list[str] | None, typer.Option(help="Backbones to fit a head on. The first is timed.")] = None,
    part: Annotated[list[str] | None, typer.Option(help=f"Some of {', '.join(PARTS)}. Default: all.")] = None,
    trials: Annotated[int, typer.Option(help="For each simulation of --min-precision.")] = 5000,
) -> None:
    folder = folder.resolve()
    parts = part or PARTS
    rows = []
    with empty_folder():
        photos = add_photos(folder) if parts != ["promise"] else []
        for number, backbone in enumerate((model or MODELS) if photos else []):
            name = "head-on-" + backbone.partition(".")[0]
            nslabels.train(frozen=True, model=backbone, name=name)
            if "speed" in parts and not number:
                speed(name, folder, photos[0])
            if "export" in parts:
                rows += exported(name, photos)
    if rows:
        print(f"\nONNX files on one thread, and against the stored model on {len(photos)} new photos")
        header = ["Model", "File", "MB", "ms for a photo", "ms at the model's size"]
        print_table([*header, "Mean total variation", "Confident labels changed"], rows)
    if "promise" in parts:
        promise.main(trials)


if __name__ == "__main__":
    typer.run(main)
