"""Timing a command or a function in a process of its own. Peak memory is as Linux reports it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

Ticks = list[tuple[float, int]]  # the time, and how many images were done by then
# A child's peak would otherwise start from ours, which includes the inputs that we have just made.
_RELAY = """
import resource, subprocess, sys, time
started = time.time()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE).stdout
print(output.decode().splitlines()[-1] if output.strip() else "")
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(started, time.time(), usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Failed(SystemExit):
    """With what the process wrote to stderr."""


@dataclass(frozen=True)
class Timing:
    started: float
    seconds: float  # of the whole process
    cpu_seconds: float
    gigabytes: float
    last_line: str

    @property
    def result(self) -> Any:
        return json.loads(self.last_line)

    @property
    def rate(self) -> float:
        """Images a second after the first quarter, for a function that returns `Ticks`."""
        *_, (end, total) = ticks = self.result
        start, done = next(tick for tick in ticks if tick[1] >= total / 4)
        return float((total - done) / (end - start))


def command(*words: object) -> Timing:
    return _process("-m", "nslabels", *words)


def function(name: str, *arguments: Any, **options: Any) -> Timing:
    """`name` is a function of this package, as `module.function`."""
    return _process("-m", __name__, name, json.dumps([arguments, options]))


def _process(*words: object) -> Timing:
    paths = [str(Path(__file__).absolute().parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    line = [sys.executable, "-S", "-c", _RELAY, sys.executable, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise Failed(done.stderr)
    last_line, figures = done.stdout.splitlines()
    started, ended, cpu_seconds, kilobytes = map(float, figures.split())
    return Timing(started, ended - started, cpu_seconds, kilobytes * 1024 / 1e9, last_line)


def tick(ticks: Ticks, done: int) -> None:
    ticks.append((time.time(), done))


if __name__ == "__main__":
    arguments, options = json.loads(sys.argv[2])
    module, _, name = sys.argv[1].partition(".")
    print(json.dumps(getattr(import_module(f"{__package__}.{module}"), name)(*arguments, **options)))
