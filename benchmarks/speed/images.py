"""`infer`, `train` and `run` against timm's loader and, where it is installed, DALI."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nslabels
from benchmarks.common import TEACHERS, empty_folder, print_table
from benchmarks.speed import inputs, timing
from benchmarks.speed.loaders import GPU

_HEADER = ["Side", "Steady, images/s", "nslabels against it", "Whole process, s", "nslabels against it"]


def _peers(quick: bool) -> dict[str, tuple[str, bool, bool]]:
    """Each one's loader, and whether it is tuned and compiled."""
    peers = {"timm's defaults": ("timm", False, False)} if not GPU else {}
    if GPU or not quick:
        peers |= {"timm, tuned": ("timm", True, False), "timm, tuned and compiled": ("timm", True, True)}
    if GPU and find_spec("nvidia") and find_spec("nvidia.dali"):
        peers |= {"DALI, compiled": ("dali", True, True)}
    return peers


def _time_peers(function: str, *arguments: Any, quick: bool) -> dict[str, timing.Timing]:
    """One that fails is named, and costs none of the other figures."""
    timings = {}
    for name, how in _peers(quick).items():
        try:
            timings[name] = timing.function(function, *arguments, *how)
        except timing.Failed as error:
            print(f"{name} failed:\n{error}")
    return timings


def _report(title: str, ours: dict[str, timing.Timing], peers: dict[str, timing.Timing]) -> None:
    """The ratios are those of the first of `ours`."""
    first = next(iter(ours.values()))
    rows = [
        [
            name,
            f"{it.rate:,.1f}",
            f"{first.rate / it.rate:.2f}x",
            f"{it.seconds:.1f}",
            f"{it.seconds / first.seconds:.2f}x",
        ]
        for name, it in (ours | peers).items()
    ]
    print(f"\n{title}")
    print_table(_HEADER, rows)


def _infer(kind: str, photos: list[Path], count: int, teacher: str, quick: bool, crops: bool = False) -> None:
    with empty_folder():
        inputs.write_photos(photos, count, kind)
        nslabels.add("pool")
        ours = {"nslabels, compiled": timing.function("ours.infer", teacher=teacher, compile=True)} if GPU else {}
        ours["nslabels"] = timing.function("ours.infer", teacher=teacher)
        if crops:
            nslabels.infer(teacher=teacher, keep_crops=True)
            ours["nslabels, from crops"] = timing.function("ours.infer", teacher=teacher, compile=GPU or None)
        peers = _time_peers("loaders.infer", teacher, min(256 if GPU else 32, max(1, count // 4)), quick=quick)
        _report(f"infer: {teacher}, {count:,} {kind} files", ours, peers)


def infer(photos: list[Path], scale: float) -> None:
    """Compiled peers get whole batches only: a shorter last one would have them compile again."""
    _infer("JPEG", photos, round((102_400 if GPU else 4000) * scale), TEACHERS[0], quick=True, crops=GPU)


def others(photos: list[Path], scale: float) -> None:
    count = round((51_200 if GPU else 384) * scale)
    for teacher in TEACHERS[GPU:]:
        _infer("JPEG", photos, count, teacher, quick=False)
    _infer("PNG", photos, count, TEACHERS[1], quick=True)
    _infer("12-megapixel JPEG", photos, count // 4, TEACHERS[1], quick=True, crops=True)


def _train(photos: list[Path], kind: str, model: str, size: int, batch: int, steps: int, pool: int) -> None:
    classes = 1000 if size > 64 else 10
    inputs.write_photos(photos, pool, kind)
    nslabels.add("pool")
    inputs.add_iteration(classes, 1, top_k=10)
    nslabels.query()
    options = {"model": model, "img_size": size, "batch_size": batch, "steps": steps, "compile": GPU or None}
    ours = timing.function("ours.train", **options)
    peers = _time_peers("loaders.train", model, size, batch, steps, classes, quick=False)
    _report(f"train: {model}, {size} px, {steps:,} steps of {batch:,}", {"nslabels": ours}, peers)
    print(f"nslabels waited for data {float(Path('waited.txt').read_text()):.1%} of the time.")


def _scaled_batch(batch: int, scale: float) -> int:
    """Return a smaller batch for a rehearsal, at under a tenth of the size."""
    return min(batch, max(4, round(10 * scale * batch)))


def train(photos: list[Path], scale: float) -> None:
    batch, steps = (256, max(4, round(400 * scale))) if GPU else (32, max(2, round(6 * scale)))
    batch = _scaled_batch(batch, scale)
    with empty_folder():  # The pool is larger than is drawn, so that every image is decoded, as the peers' are.
        _train(photos, "JPEG", "resnet50", 224, batch, steps, (steps + 1) * batch)


def small(photos: list[Path], scale: float) -> None:
    model, batch, steps, pool = ("nsnet64", 1024, 4000, 50_000) if GPU else ("nsnet32", 64, 60, 1000)
    batch = _scaled_batch(batch, scale)
    steps, pool = max(4, round(steps * scale)), max(batch, round(pool * scale))
    with empty_folder():
        _train(photos, "32 px PNG", model, 32, batch, steps, pool)
        rate = timing.function("ours.run", teacher="student-1", steps=steps, batch_size=batch, compile=GPU or None)
        print(f"run, with its relabelling{' and compiling' if GPU else ''}: {rate.result:,.0f} samples/s")
