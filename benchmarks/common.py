"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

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


def link(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, file in enumerate(files):
        (folder / f"{number:07}{file.suffix}").symlink_to(file)
