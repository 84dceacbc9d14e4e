"""How long `train --frozen`, `infer` and `similar` take on images that are already embedded.

The images are tiny and their features are random, in DINOv2-S's shape: no command reads a pixel.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
import typer
from PIL import Image

import nslabels
from benchmarks.common import empty_folder
from nslabels.store import Store
from nslabels.store.features import FeatureRows, FeatureWriter
from nslabels.vision.backbone import load_backbone

_ROWS_AT_ONCE = 20_000


def _report(what: str, command: Callable[[], object]) -> None:
    walls, cpus = [], []
    for _ in range(5):
        wall = time.perf_counter()
        cpu = time.process_time()
        command()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    print(f"{what}, the median of 5: {median(walls):.2f} s, or {median(cpus):.2f} s of CPU time")


def main(images: int = 100_000, classes: int = 10) -> None:
    rng = np.random.default_rng(0)
    with empty_folder():
        Path("pool").mkdir()
        for number in range(images):
            Image.new("RGB", (1, 1), number).save(f"pool/{number}.bmp")
        nslabels.add("pool")
        for number in range(5 * classes):
            Path(f"train/c{number % classes}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (1, 1), images + number).save(f"train/c{number % classes}/{number}.bmp")
        nslabels.add("train", as_="labeled")
        timm.models.save_for_hf(timm.create_model("vit_small_patch14_dinov2"), "backbone", safe_serialization=True)
        store = Store.open()
        backbone = load_backbone(store, "backbone", torch.device("cpu"))
        writer = FeatureWriter(store, backbone.record, "fp32")
        for ids in np.array_split(np.arange(images + 5 * classes), images // _ROWS_AT_ONCE + 1):
            writer.add(FeatureRows(ids, rng.standard_normal((len(ids), sum(backbone.record.layers.values())), "f")))
            writer.publish(writer.write())
        _report(f"train --frozen on {5 * classes:,} labels", lambda: nslabels.train(frozen=True))
        _report(f"infer on {images:,} images with {classes:,} classes", nslabels.infer)
        _report("similar, with no index", lambda: nslabels.similar(0))


if __name__ == "__main__":
    typer.run(main)
