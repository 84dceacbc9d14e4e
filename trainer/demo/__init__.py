"""`demo`: the whole loop, offline, on the digits in this folder. CREDIT.md says whose they are."""

import io
import time
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from nslabels.errors import require
from nslabels.options.images import Split
from nslabels.options.training import DemoOptions, RunOptions, TrainOptions
from nslabels.progress import Reporter
from nslabels.sources.add import register
from nslabels.sources.entries import Entry, Source
from nslabels.stats import Comparison
from nslabels.store import Store
from nslabels.trainer.run import Outcome, run
from nslabels.trainer.train import train
from nslabels.vision.device import pick_device

_SIDE = 28
_PER_DIGIT = 500
_HELD_OUT = (100, 150)  # of each digit, the first 100 are test and the next 50 val
_LABELED = 3  # of each digit
# A mirrored digit is not that digit.
_TEACHER = TrainOptions(model="nsnet16", steps=200, batch_size=32, hflip=0, color=False)
_RUN = RunOptions(steps=280, relabels=5)


@dataclass(frozen=True, kw_only=True)
class Demo:
    """The result of `demo`."""

    store: str
    teacher: str
    student: str
    teacher_accuracy: float  # on the test split
    student_accuracy: float
    comparison: Comparison
    outcome: Outcome  # of its `run`
    images: dict[str, int]  # by split
    iterations: tuple[int, int]  # the teacher's labels and the student's
    seconds: float


def demo(options: DemoOptions) -> Demo:
    """Train a teacher on 30 labelled digits, and then `run` on the unlabelled ones."""
    started = time.perf_counter()
    target = Store(options.store)
    require(
        not target.exists or target.header.demo,
        f"{target.path} holds your own data. Give the demo a store of its own, such as --store demo.db.",
    )
    pick_device(options.device)
    target.create(demo=True)
    splits = digits_by_split(options.seed)
    for split, entries in splits.items():
        register(
            target, Source(location="digits#", loose=False, entries=entries, total=len(entries)), split, Reporter()
        )

    teacher = train(replace(_TEACHER, **vars(options)))
    outcome = run(replace(_RUN, teacher=teacher.name, **vars(options)))
    assert isinstance(outcome, Outcome)
    return Demo(
        store=target.path,
        teacher=outcome.teacher,
        student=outcome.student,
        teacher_accuracy=outcome.models[0].accuracy,
        student_accuracy=outcome.models[1].accuracy,
        comparison=outcome.comparisons[0],
        outcome=outcome,
        images={split: len(entries) for split, entries in splits.items()},
        iterations=(outcome.iterations[0], outcome.iterations[-1]),
        seconds=time.perf_counter() - started,
    )


def digits_by_split(seed: int) -> dict[Split, list[Entry]]:
    """Cut the digits out of their one image, where they lie in order, 100 to a row."""
    with files(__name__).joinpath("digits.webp").open("rb") as file:
        sheet = np.asarray(Image.open(file).convert("L"))
    digits = sheet.reshape(-1, _SIDE, 100, _SIDE).swapaxes(1, 2).reshape(-1, _SIDE, _SIDE)
    # The held-out digits are the same for every seed, so that one store can take several runs.
    order = np.random.default_rng(0).permuted(np.arange(len(digits)).reshape(10, _PER_DIGIT), axis=1)
    test, val, rest = np.split(order, _HELD_OUT, axis=1)
    labeled, pool = np.split(np.random.default_rng(seed).permuted(rest, axis=1), [_LABELED], axis=1)
    splits: dict[Split, Any] = {"labeled": labeled, "unlabeled": pool, "val": val, "test": test}
    return {
        split: [Entry(str(n), str(n // _PER_DIGIT), _png(digits[n])) for n in np.sort(numbers, axis=None)]
        for split, numbers in splits.items()
    }


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
