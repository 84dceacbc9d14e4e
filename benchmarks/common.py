"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from nslabels.threads import cores

TEACHERS = ["resnet50.a1_in1k", "efficientnet_b0.ra_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]


@contextmanager
def empty_folder(keep: Path | None = None) -> Iterator[None]:
    """Work in a temporary folder, or in a new one to `keep`."""
    os.environ.pop("NSLABELS_STORE", None)
    if keep:
        keep.mkdir()
    with tempfile.TemporaryDirectory() as folder, chdir(keep or folder):
        yield


def command(*words: object) -> Any:
    """Run an nslabels command as a user would, and return its JSON."""
    line = [sys.executable, "-m", "nslabels", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def photos_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.resolve().rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))


def link(files: Iterable[Path], folder: Path, suffix: str = "") -> None:
    folder.mkdir(parents=True)
    for number, file in enumerate(files):
        (folder / f"{number:07}{suffix or file.suffix}").symlink_to(file)


def add_digits(seed: int, tail: float = 1) -> None:
    """The demo's digits, as folders and in a store. The pool's largest class is `tail` times its smallest."""
    import nslabels
    from nslabels.trainer.demo import digits_by_split

    for split, entries in digits_by_split(seed).items():
        for digit in range(10):
            ours = [entry for entry in entries if entry.label == str(digit)]
            rank = (3 * digit + seed) % 10 if split == "unlabeled" else 0
            Path(split, str(digit)).mkdir(parents=True)
            for entry in ours[: round(len(ours) * tail ** (-rank / 9))]:
                Path(split, str(digit), f"{entry.path}.png").write_bytes(entry.data or b"")
        nslabels.add(split, as_=split)


def in_processes(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """`map`, with one core for each call. Small networks train faster that way than on all cores in turn."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(cores(), get_context("spawn")) as processes:
        return list(processes.map(function, *arguments))


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
