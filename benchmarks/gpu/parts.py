"""The parts of the check of a GPU, in order: correctness, then speed, then accuracy."""

import math
from functools import partial
from pathlib import Path

from benchmarks.gpu.runner import Part

TEACHER = "resnet50.a1_in1k"
NAMES = ("doctor", "tests", "compiled-tests", "agreement", "infer", "train", "small", "cifar-4000", "cifar-250")
_TRAINING_MINUTES = 5
_AROUND_TRAINING = 75  # seconds, for adding the images and for the verdict


def stages(photos: Path, cifar: Path | None, scale: float) -> list[list[Part]]:
    """Return the parts in groups. Those of a group run side by side, so each timed part is alone in its own."""

    def fixed(name: str, limit: float, *words: object) -> Part:
        return Part(name, lambda _: words, limit, limit / 2)

    pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_gpu.py", "-k"
    photo_count = math.ceil(500 * scale)
    correctness = [
        fixed("doctor", 150, "-m", "nslabels", "doctor", "--model", TEACHER, "--json"),
        fixed("tests", 150, *pytest, "not compile and not doctor"),
        fixed("compiled-tests", 150, *pytest, "compile or doctor"),
        fixed("agreement", 150, "-m", "benchmarks.agreement", photos, "--teacher", TEACHER, "--limit", photo_count),
    ]
    speed = [
        [fixed(name, 240, "-m", "benchmarks.speed", photos, name, "--scale", scale)]
        for name in ("infer", "train", "small")
    ]
    limit = 60 * _TRAINING_MINUTES + _AROUND_TRAINING
    accuracy = [
        [Part(f"cifar-{labels}", partial(_accuracy, cifar, labels), limit, _AROUND_TRAINING + 30)]
        for labels in (4000, 250)
        if cifar
    ]
    return [correctness, *speed, *accuracy]


def _accuracy(cifar: Path, labels: int, seconds: float) -> tuple[object, ...]:
    """Return the arguments of a run from scratch, which is given five minutes or what is left of the time."""
    minutes = round(min(_TRAINING_MINUTES, (seconds - _AROUND_TRAINING) / 60), 1)
    data = cifar / "train", "--test-data", cifar / "test", "--labels", labels // 10, "--pool", 5000
    return "-m", "benchmarks.accuracy", *data, "--model", "nsnet64", "--minutes", minutes
