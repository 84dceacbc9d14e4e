"""The demo's gain and whole-process time, over several seeds."""

import time
from statistics import mean

import typer

from benchmarks.common import command, empty_folder


def main(seeds: int = 3) -> None:
    gains = []
    for seed in range(seeds):
        with empty_folder():
            started = time.perf_counter()
            result = command("demo", "--seed", seed)
            seconds = time.perf_counter() - started
        teacher, student = result["teacher_accuracy"], result["student_accuracy"]
        gains.append(100 * (student - teacher))
        print(f"seed {seed}: teacher {teacher:.1%}, student {student:.1%}, {seconds:.0f} s", flush=True)
    print(f"mean gain {mean(gains):.1f} points")


if __name__ == "__main__":
    typer.run(main)
