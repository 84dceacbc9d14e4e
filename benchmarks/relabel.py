"""The store's share of a relabelling in `run`: all that is not the student's training or its forward passes."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import typer
from PIL import Image

import nslabels
from benchmarks.common import empty_folder
from nslabels.trainer import data
from nslabels.trainer.relabel import Relabeller
from nslabels.vision.image_job import ImageJob

_seconds: dict[str, list[float]] = defaultdict(list)


def clock(owner: Any, name: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    @wraps(function)
    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **options)
        _seconds[name].append(time.perf_counter() - started)
        return result

    setattr(owner, name, timed)


def main(images: int = 50_000, relabels: int = 6) -> None:
    rng = np.random.default_rng(0)
    with empty_folder():
        for split, count in (("labeled", 250), ("val", 1000), ("unlabeled", images)):
            for number in range(count):
                Path(split, str(number % 10)).mkdir(parents=True, exist_ok=True)
                pixels = rng.normal(60 + 12 * (number % 10), 60, (8, 8, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(f"{split}/{number % 10}/{number}.bmp")
            nslabels.add(split, as_=split)  # type: ignore[arg-type]
        nslabels.train(model="nsnet16", steps=60, img_size=8)
        for owner, name in (
            (Relabeller, "label"),
            (ImageJob, "_work"),
            (Relabeller, "select"),
            (data, "pseudo_labeled_set"),
        ):
            clock(owner, name)
        nslabels.run(steps=10 * relabels, relabels=relabels, control=False)
    commit = median(np.subtract(_seconds["label"], _seconds["_work"]))
    select, read = median(_seconds["select"]), median(_seconds["pseudo_labeled_set"])
    print(f"{images:,} images, the median of {relabels}: commit {commit:.3f} s, query and manifest {select:.3f} s")
    print(f"together {commit + select:.3f} s; the trainer then reads the targets in {read:.3f} s")


if __name__ == "__main__":
    typer.run(main)
