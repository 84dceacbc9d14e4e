"""The parts of the check of a GPU, in order: correctness, then speed, then accuracy."""

import math
from functools import partial
from pathlib import Path

from benchmarks.gpu.runner import Part

TEACHER = "resnet50.a1_in1k"
NAMES = ("doctor", "tests", "compiled-tests", "agreement", "infer", "train", "small", "cifar-4000", "cifar-250")
_TRAINING_MINUTES = 5
_AROUND_TRAINING = 75  # seconds, for adding the images and for the verdict
_AGREEMENT_LIMIT = 0.015  # of the mean total variation from timm in fp32
_FIND_GPU = """
import sys, torch
from nslabels.vision.device import pick_device, unusable_gpu
from nslabels.vision.hardware import hardware
device = pick_device(None)
print(f"{hardware(device).name}, torch {torch.__version__}")
sys.exit((unusable_gpu() or "This machine has no GPU.") if device.type == "cpu" else 0)
"""
# It comes before all others, which without a GPU would pass on the CPU.
DEVICE = Part("device", lambda _: ("-c", _FIND_GPU), 120, 0)


def stages(photos: Path, cifar: Path | None, scale: float) -> list[list[Part]]:
    """Return the parts in groups. Those of a group run side by side, so each timed part is alone in its own."""

    def fixed(name: str, limit: float, *words: object) -> Part:
        return Part(name, lambda _: words, limit, limit / 2)

    pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_gpu.py", "-k"
    agreement = "--teacher", TEACHER, "--limit", max(8, math.ceil(500 * scale)), "--fail-above", _AGREEMENT_LIMIT
    correctness = [
        fixed("doctor", 150, "-m", "nslabels", "doctor", "--model", TEACHER, "--json"),
        fixed("tests", 150, *pytest, "not compile and not doctor"),
        fixed("compiled-tests", 150, *pytest, "compile or doctor"),
        fixed("agreement", 150, "-m", "benchmarks.agreement", photos, *agreement),
    ]
    speed = [
        [fixed(name, 240, "-m", "benchmarks.speed", photos, name, "--scale", scale)]
        for name in ("infer", "train", "small")
    ]
    limit = 60 * _TRAINING_MINUTES + _AROUND_TRAINING
    accuracy = [
        [Part(f"cifar-{labels}", partial(_accuracy, cifar, labels, scale), limit, _AROUND_TRAINING + 30)]
        for labels in (4000, 250)
        if cifar
    ]
    return [correctness, *speed, *accuracy]


def _accuracy(cifar: Path, labels: int, scale: float, seconds: float) -> tuple[object, ...]:
    """Return the arguments of a run from scratch, which is given five minutes or what is left of the time.

    It has no val split, which would be more labels than it claims. Only a rehearsal's scale makes it smaller.
    """
    share = min(1, 10 * scale)
    minutes = max(0.1, round(min(_TRAINING_MINUTES * share, (seconds - _AROUND_TRAINING) / 60), 1))
    sizes = "--labels", max(2, round(labels / 10 * share)), "--pool", round(5000 * share), "--val", 0
    run = "--model", "nsnet64", "--no-frozen", "--no-control", "--minutes", minutes
    return "-m", "benchmarks.accuracy", cifar / "train", "--test-data", cifar / "test", *sizes, *run
