"""`demo`: the whole loop, offline, on the digits in this folder. CREDIT.md says whose they are."""

import io
import time
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from nslabels.comparison import Comparison
from nslabels.errors import require
from nslabels.progress import Callback, Notice, Progress, Reporter
from nslabels.selection.querying import query
from nslabels.sources.adding import register
from nslabels.sources.entries import Entry, Source
from nslabels.store import Location, Store
from nslabels.store.images import Split
from nslabels.trainer.training import train
from nslabels.vision.evaluation import eval
from nslabels.vision.hardware import pick_device
from nslabels.vision.inference import infer

_PER_DIGIT, _SIDE = 500, 28
_TEST, _VAL, _LABELED = 100, 50, 3  # of each digit; the rest are the pool
# A mirrored digit is not that digit.
_RECIPE: dict[str, Any] = {"hflip": 0.0, "color": False}
_TEACHER: dict[str, Any] = {"model": "nsnet16", "steps": 200, "batch_size": 32}
_STUDENT: dict[str, Any] = {"steps": 150, "lr": 1e-3, "batch_size": 64, "ratio": 3.0, "temperature": 0.5}
# Each round trusts more of the pool: this many of each digit.
_ROUNDS = (100, 180, 250, 320)


@dataclass(frozen=True, kw_only=True)
class Demo:
    store: str
    teacher: str
    student: str
    teacher_accuracy: float  # on the test split
    student_accuracy: float
    comparison: Comparison
    images: dict[str, int]  # by split
    iterations: tuple[int, int]  # the teacher's labels and the student's
    seconds: float


def demo(
    *, seed: int = 0, device: str | None = None, store: Location | None = None, progress: Callback | None = None
) -> Demo:
    """Teach a network digits from 30 labels, then self-train it on unlabelled ones, and test both.

    Args:
        seed: Picks the 30 labelled digits, and seeds the training.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        store: A new store, or one that an earlier demo left. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    started, target, reporter = time.perf_counter(), Store(store), Reporter(progress)
    require(seed >= 0, "--seed must be at least 0.")
    require(
        not target.exists or target.header.demo,
        f"{target.path} holds your own data. Give the demo a store of its own, such as --store demo.db.",
    )
    pick_device(device)
    target.create(demo=True)
    counts = _add_digits(target, seed)

    def bars_only(event: Progress | Notice) -> None:
        if isinstance(event, Progress):
            reporter(event)

    common: dict[str, Any] = {"store": target.path, "device": device, "progress": bars_only}
    model = teacher = train(seed=seed, **_RECIPE, **_TEACHER, **common)
    reporter.note(f"{teacher.name} learnt from {teacher.labeled} labelled digits: {teacher.val_accuracy:.1%} on val.")
    first = last = infer(teacher=teacher.name, **common).iteration
    for number, balance in enumerate(_ROUNDS, 1):
        manifest = query("conf > 0.3", balance=balance, iteration=last, out=None, store=target.path)
        model = train(manifest.path, init=model.name, seed=seed + number, **_RECIPE, **_STUDENT, **common)
        reporter.note(
            f"{model.name} added {manifest.images:,} pseudo-labelled digits: {model.val_accuracy:.1%} on val."
        )
        last = infer(teacher=model.name, **common).iteration
    result = eval(teacher.name, model.name, split="test", **common)
    return Demo(
        store=str(target.path),
        teacher=teacher.name,
        student=model.name,
        teacher_accuracy=result.models[0].accuracy,
        student_accuracy=result.models[1].accuracy,
        comparison=result.comparisons[0],
        images=counts,
        iterations=(first, last),
        seconds=time.perf_counter() - started,
    )


def _add_digits(store: Store, seed: int) -> dict[str, int]:
    with files(__name__).joinpath("digits.webp").open("rb") as file:
        sheet = np.asarray(Image.open(file).convert("L"))
    digits = sheet.reshape(-1, _SIDE, 100, _SIDE).swapaxes(1, 2).reshape(-1, _SIDE, _SIDE)
    # The held-out digits are the same for every seed, so that one store can take several runs.
    order = np.random.default_rng(0).permuted(np.arange(len(digits)).reshape(10, _PER_DIGIT), axis=1)
    test, val, rest = np.split(order, [_TEST, _TEST + _VAL], axis=1)
    labeled, pool = np.split(np.random.default_rng(seed).permuted(rest, axis=1), [_LABELED], axis=1)
    splits: dict[Split, Any] = {"labeled": labeled, "unlabeled": pool, "val": val, "test": test}
    for split, numbers in splits.items():
        entries = [Entry(str(n), str(n // _PER_DIGIT), _png(digits[n])) for n in np.sort(numbers, axis=None)]
        source = Source(location="digits#", loose=False, entries=entries, total=len(entries))
        register(store, source, split, Reporter())
    return {split: numbers.size for split, numbers in splits.items()}


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
