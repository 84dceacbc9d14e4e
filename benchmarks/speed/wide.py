"""Every other command, at one size and at ten times it, through the command line and through Python."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import nslabels
from benchmarks.common import add_digits, empty_folder, print_table
from benchmarks.speed import inputs, timing

Call = tuple[str, list[Any], dict[str, Any]]  # a command, its arguments and its options
_HISTORY = "conf > 0.3 AND label = prev_label AND site <> 'B'"
_BY_ITERATION = "SELECT iteration, avg(conf) FROM labels GROUP BY ALL"


def startup(_: list[Path], scale: float) -> None:
    with empty_folder():
        add_digits(0)
        inputs.add_iteration(10, 1)
        print("\nOn the demo's digits, the median of 7")
        for words in (["--help"], ["status"], ["sql", "SELECT label, count(*) FROM latest GROUP BY ALL"]):
            print(f"{words[0]}: {median(timing.command(*words).seconds for _ in range(7)):.2f} s", flush=True)


def _rows(photos: list[Path], count: int) -> Iterator[Call]:
    inputs.link_pool(photos, count)
    inputs.add_pool(count)
    inputs.add_iteration(1000, 1, top_k=5)
    inputs.add_iteration(1000, 2, top_k=5)
    yield "query", [_HISTORY], {"balance": count // 2000}
    yield "query", ["conf > 0.3"], {"balance": "auto", "align": "auto"}
    yield "show", ["flips > 0"], {"out": "show.html"}
    yield "export", ["manifest.lance", "out.parquet"], {"overwrite": True}
    yield "export", ["manifest.lance", "out.csv"], {"overwrite": True}
    yield "report", [], {"out": "report.html"}
    yield "verify", [], {}


def _imports(_: list[Path], count: int) -> Iterator[Call]:
    inputs.write_predictions("p.parquet", count, 1000)
    yield "import_", ["p.parquet"], {"add_missing": True}
    yield "import_", ["p.parquet"], {}


def _classes(photos: list[Path], count: int) -> Iterator[Call]:
    inputs.link_pool(photos, count)
    inputs.add_pool(count)
    for seed in (1, 2):
        inputs.add_iteration(21_000, seed, top_k=16)
    yield "query", ["conf > 0.3"], {"balance": "auto", "align": "auto"}
    yield "drift", [1, 2], {}
    yield "report", [], {"out": "report.html"}


def _iterations(photos: list[Path], count: int) -> Iterator[Call]:
    inputs.link_pool(photos, 50_000)
    inputs.add_pool(50_000)
    for seed in range(count):
        inputs.add_iteration(10, seed + 1, top_k=10)
    yield "status", [], {}
    yield "sql", [_BY_ITERATION], {}
    yield "drift", [], {}
    yield "report", [], {"out": "report.html"}


def _files(photos: list[Path], count: int) -> Iterator[Call]:
    inputs.write_photos(photos, count, "32 px JPEG")
    yield "add", ["pool"], {}
    yield "add", ["./pool"], {}


def _held_out(photos: list[Path], count: int) -> Iterator[Call]:
    add_digits(0)
    nslabels.train(model="nsnet16", steps=2)
    os.mkdir("more")
    inputs.write_photos(photos, count, "32 px JPEG", Path("more/0"))
    nslabels.add("more", as_="test")
    yield "eval", [], {"split": "test"}


# What grows, and to how many.
_CASES: dict[str, tuple[Callable[[list[Path], int], Iterator[Call]], int]] = {
    "rows": (_rows, 10_000_000),
    "rows of predictions": (_imports, 10_000_000),
    "rows of 21,000 classes": (_classes, 1_000_000),
    "iterations": (_iterations, 100),
    "small files": (_files, 200_000),
    "test images": (_held_out, 20_000),
}


def _words(name: str, arguments: list[Any], options: dict[str, Any]) -> list[Any]:
    flags = [[f"--{option.replace('_', '-')}", *[value] * (value is not True)] for option, value in options.items()]
    return [name.rstrip("_"), *arguments, *(word for flag in flags for word in flag)]


def _both_ways(call: Call) -> list[str]:
    """Python goes first, on a copy of the store, so that each finds the same one."""
    name, arguments, options = call
    if os.path.exists("nslabels.db"):
        shutil.copytree("nslabels.db", "before.db", copy_function=os.link)
    inside = timing.function("ours.called", name, *arguments, **options).result
    shutil.rmtree("nslabels.db")
    if os.path.exists("before.db"):
        os.rename("before.db", "nslabels.db")
    timed = timing.command(*_words(*call))
    return [f"{timed.seconds:.1f} / {inside:.1f}", f"{timed.gigabytes:.1f}"]


def wide(photos: list[Path], scale: float) -> None:
    print("\nSeconds are the whole command's / the Python function's")
    print_table(["Work", "Of", "A tenth, s", "GB", "All, s", "GB"], [])
    for unit, (case, most) in _CASES.items():
        cells: dict[int, list[str]] = defaultdict(list)
        for count in (max(2, round(most * scale / 10)), max(2, round(most * scale))):
            with empty_folder():
                calls = [(call, _both_ways(call)) for call in case(photos, count)]
            for number, (_, figures) in enumerate(calls):
                cells[number] += figures
        for number, (call, _) in enumerate(calls):
            print(
                f"| `{' '.join(map(str, _words(*call)))}` | {count:,} {unit} | {' | '.join(cells[number])} |",
                flush=True,
            )
