"""How long `infer` and `similar` take on images that are already embedded.

The images are tiny and their features are random, in DINOv2-S's shape: neither command reads a pixel.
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
from nslabels.store import Store, model_files
from nslabels.store.features import FeatureRows, FeatureWriter
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.vision import models
from nslabels.vision.backbone import Backbone, load_backbone

_ROWS_AT_ONCE = 20_000


def _store_head(store: Store, backbone: Backbone, classes: list[str], rng: np.random.Generator) -> None:
    weight = rng.standard_normal((len(classes), backbone.record.layers["final"]), np.float32) / 10
    head = backbone.with_head("final", weight, np.zeros(len(classes), np.float32), classes)
    record = Model(
        name="head",
        architecture="vit_small_patch14_dinov2",
        origin=backbone.name,
        pretrained=True,
        parent=None,
        classes=store.keep_classes(classes),
        parameters=models.count_parameters(head.network),
        digest=head.digest,
        files={},
        manifests=[],
        images_version=Images(store).pin(),
        recipe={},
        promoted=True,
        val_accuracy=None,
        seconds=0.0,
        job="head",
        features=backbone.key,
        layer="final",
    )
    model_files.save(store, record, models.model_files(head), "head", "teacher")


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
        timm.models.save_for_hf(timm.create_model("vit_small_patch14_dinov2"), "backbone", safe_serialization=True)
        store = Store.open()
        backbone = load_backbone(store, "backbone", torch.device("cpu"))
        writer = FeatureWriter(store, backbone.record, "fp32")
        for ids in np.array_split(np.arange(images), images // _ROWS_AT_ONCE + 1):
            writer.add(FeatureRows(ids, rng.standard_normal((len(ids), sum(backbone.record.layers.values())), "f")))
            writer.publish(writer.write())
        _store_head(store, backbone, [f"class {number}" for number in range(classes)], rng)
        _report(f"infer on {images:,} images with {classes:,} classes", nslabels.infer)
        _report("similar, with no index", lambda: nslabels.similar(0))


if __name__ == "__main__":
    typer.run(main)
