"""Our side: the commands' own functions, from files on disk to what they commit."""

import time
from typing import Any

import nslabels
from benchmarks.speed.timing import Ticks, tick


def _following(task: str, ticks: Ticks) -> Any:
    return lambda event: tick(ticks, event.done) if getattr(event, "task", None) == task else None


def infer(**options: Any) -> Ticks:
    ticks: Ticks = []
    tick(ticks, nslabels.infer(**options, progress=_following("Labelling", ticks)).images)
    return ticks


def embed(**options: Any) -> Ticks:
    ticks: Ticks = []
    tick(ticks, nslabels.embed(**options, progress=_following("Embedding", ticks)).images)
    return ticks


def train(**options: Any) -> Ticks:
    ticks: Ticks = []
    result = nslabels.train("manifest.lance", **options, progress=_following("Training", ticks))
    with open("waited.txt", "w") as file:
        file.write(str(result.waited / result.seconds))
    return ticks


def run(**options: Any) -> float:
    """Samples a second over the student's round, its relabelling included."""
    seconds: Any = nslabels.run(**options, control=False).seconds
    return float(options["steps"] * options["batch_size"] / (seconds["student"] + seconds["relabelling"]))


def called(name: str, *arguments: Any, **options: Any) -> float:
    """The seconds that a function takes once it is imported."""
    function, started = getattr(nslabels, name), time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started
