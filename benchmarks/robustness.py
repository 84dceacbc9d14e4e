"""Two published models under stress, on ImageNet photos whose names start with their WordNet ids."""

import subprocess
import sys
from pathlib import Path

import typer

from benchmarks.common import empty_folder, photos_in

MODELS = ["efficientnet_b0.ra_in1k", "tf_efficientnet_b0.ns_jft_in1k"]


def main(photos: Path, images: int = 60, sequences: int = 12) -> None:
    files = photos_in(photos)
    with empty_folder():
        for file in files:
            (folder := Path("photos", file.name.partition("_")[0])).mkdir(parents=True, exist_ok=True)
            (folder / file.name).symlink_to(file)
        stresses = (
            ["--corruptions", "--attack", "--eps", 1, "--limit", images],
            ["--perturbations", "--limit", sequences],
        )
        for options in stresses:
            line = [sys.executable, "-m", "nslabels", "eval", *MODELS, "--data", "photos", *map(str, options)]
            subprocess.run(line, check=True)


if __name__ == "__main__":
    typer.run(main)
