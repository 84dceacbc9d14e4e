"""`infer` and `embed` on a CPU, against timm's loader feeding OpenVINO at the same precision, and timm's defaults."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from huggingface_hub import constants, hf_hub_download

import nslabels
from benchmarks.common import TEACHERS, empty_folder, print_table
from benchmarks.speed import inputs, timing
from nslabels.options.inference import DEFAULT_BACKBONE
from nslabels.vision.cpu_runtime import has_int8
from nslabels.vision.device import pick_precision

_PHOTOS = 4000


def _ours(command: str, model: str, store: str, **options: object) -> timing.Timing:
    """Time a first job: the store has no features yet, and the model has never been converted."""
    nslabels.add("pool", store=store)
    options |= {"model": model, "img_size": 224} if command == "embed" else {"teacher": model}
    caches = {"XDG_CACHE_HOME": os.path.abspath(f"{store}.cache"), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    with patch.dict(os.environ, caches):
        return timing.function(f"ours.{command}", store=store, device="cpu", **options)


def _compare(command: str, model: str, photos: list[Path], scale: float) -> None:
    count = max(128, round(_PHOTOS * scale))  # a steady rate needs several batches
    precision = pick_precision("auto", torch.device("cpu"))
    features = command == "embed"
    hf_hub_download(f"timm/{model}", "model.safetensors")  # so that no side waits for it
    with empty_folder():
        inputs.write_photos(photos, count, "JPEG")
        compile = True if count < _PHOTOS else None  # a smaller job takes the route that the whole one would
        sides = {"nslabels": _ours(command, model, "nslabels.db", precision=precision, compile=compile)}
        if features and has_int8():
            sides["nslabels, `--int8`"] = _ours(command, model, "int8.db", int8=True)
        sides["timm's loader and OpenVINO"] = timing.function("scripts.with_openvino", model, features, precision)
        sides["timm's defaults"] = timing.function("scripts.with_torch", model, features)

    measures: dict[str, Callable[[timing.Timing], float]] = {
        "Whole process, s": lambda it: it.seconds,
        "CPU time, s": lambda it: it.cpu_seconds,
    }
    if count < _PHOTOS:
        measures[f"Extrapolated to {_PHOTOS:,}, s"] = lambda it: it.seconds + (_PHOTOS - count) / it.rate
    ours = sides["nslabels"]
    rows = [
        [
            name,
            f"{it.rate:.1f} ({ours.rate / it.rate:.2f}x)",
            *(f"{measure(it):.1f} ({measure(it) / measure(ours):.2f}x)" for measure in measures.values()),
        ]
        for name, it in sides.items()
    ]
    print(f"\n{command}: {model}, {count:,} JPEG files, {precision}. In brackets, how many times as fast nslabels is.")
    print_table(["Side", "Steady, images/s", *measures], rows)


PARTS = {
    "resnet50": partial(_compare, "infer", TEACHERS[0]),
    "b0": partial(_compare, "infer", TEACHERS[1]),
    "vit-tiny": partial(_compare, "infer", TEACHERS[2]),
    "dinov2": partial(_compare, "embed", DEFAULT_BACKBONE),
}
