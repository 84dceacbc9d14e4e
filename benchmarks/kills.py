"""Kills at random moments of `add`, `infer`, `train` and `run`. Each rerun must give the unbroken result."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import typer
from PIL import Image

from benchmarks.common import empty_folder

_SMALL = ["--img-size", "16", "-b", "16", "--no-color"]
COMMANDS = {
    "add": ["add", "pool"],
    "infer": ["infer", "-b", "8"],
    "train": ["train", "manifest.lance", "--steps", "60", "--name", "student", *_SMALL],
    "run": [
        "run",
        "--model",
        "nsnet16",
        "--steps",
        "30",
        "--rounds",
        "2",
        "--relabels",
        "3",
        "--name",
        "best",
        *_SMALL,
    ],
}
# Each command's starting point is the one before's result, and this.
_SETUP = {
    "add": [["add", "labeled", "--as", "labeled"], ["add", "val", "--as", "val"]],
    "infer": [["train", "--steps", "30", "--model", "nsnet16", *_SMALL]],
    "train": [["query", "--balance", "auto"]],
    "run": [],
}
_RESULT = (
    "SELECT id, parse_filename(path), split, hash, excluded FROM images ORDER BY id",
    "SELECT iteration, id, top_ids, top_probs, flips FROM labels ORDER BY ALL",
    "SELECT iteration, complete, teacher FROM iterations",
    "SELECT manifest, iteration, digest FROM manifests",
    "SELECT name, digest, promoted, val_accuracy, manifests FROM models",
    "SELECT run, verdict, best FROM runs",
    "SELECT model, step, metric, value FROM metrics",
)
_SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def child(words: list[str], folder: str) -> None:
    """The command, saving many times a second so that kills land in its commits, and with a short first teacher."""
    from nslabels import cli
    from nslabels.sources import sync
    from nslabels.store import labels
    from nslabels.trainer import checkpoint, config

    sync.CHUNK_SECONDS = 0.02
    labels.COMMIT_SECONDS = 0.05
    checkpoint.CHECKPOINT_SECONDS = 0.1
    checkpoint.MAX_OVERHEAD = 0.5
    config.SAMPLES = 20
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.argv = ["nslabels", *words]
    cli.main()


def start(words: list[str]) -> BaseProcess:
    process = multiprocessing.get_context("forkserver").Process(target=child, args=(words, os.getcwd()))
    process.start()
    return process


def finish(words: list[str]) -> None:
    (process := start(words)).join()
    if process.exitcode:
        sys.exit(f"`nslabels {' '.join(words)}` failed:\n{Path('log.txt').read_text()}")


def result() -> list[Any]:
    import nslabels

    return [nslabels.sql(query).to_pylist() for query in _RESULT]


def make_images(rng: np.random.Generator) -> None:
    for split, count in (("labeled", 6), ("val", 12), ("pool", 400)):
        for label, colour in enumerate(np.eye(3) * 40 + 100):
            Path(split, str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = rng.normal(colour, 50, (4, 4, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).resize((16, 16)).save(f"{split}/{label}/{number}.png")


def restore(source: str, target: str) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def main(kills: int = 50, seed: int = 0) -> None:
    import nslabels

    # Forking after the slow imports puts the kills in the work, not in the start-up.
    multiprocessing.set_forkserver_preload(["timm", "torch._dynamo", "torchcodec", "duckdb"])
    rng, tally = np.random.default_rng(seed), Counter[str]()
    with empty_folder():
        make_images(rng)
        for place, (name, words) in enumerate(COMMANDS.items()):
            for setup in _SETUP[name]:
                finish(setup)
            restore("nslabels.db", "before")
            began = time.perf_counter()
            finish(words)
            seconds, unbroken = time.perf_counter() - began, result()
            while tally[name] < len(range(place, kills, len(COMMANDS))):
                restore("before", "nslabels.db")
                process, number = start(words), _SIGNALS[rng.integers(len(_SIGNALS))]
                process.join(moment := rng.uniform(0.1, 1) * seconds)
                with contextlib.suppress(ProcessLookupError):
                    if process.is_alive() and process.pid:
                        os.kill(process.pid, number)
                process.join()
                intact = nslabels.verify().ok
                if intact and result() == unbroken:
                    continue  # it had done all its work
                finish(words)
                tally.update([name, number.name, *["resumed"] * ("Resuming" in Path("log.txt").read_text())])
                differing = [query for query, a, b in zip(_RESULT, result(), unbroken, strict=True) if a != b]
                if differing or not intact or not nslabels.verify(images=True).ok:
                    sys.exit(f"{name}, {number.name} after {moment:.2f} s: {differing or 'verify failed'}")
            print(f"{name}: {tally[name]} kills within its {seconds:.1f} s, each with the unbroken result", flush=True)
    print(", ".join(f"{tally[word]} {word}" for word in ("SIGKILL", "SIGTERM", "SIGINT", "resumed")))


if __name__ == "__main__":
    typer.run(main)
