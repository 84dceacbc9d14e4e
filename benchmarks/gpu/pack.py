"""Pack the wheels, weights and images that `python3 -m benchmarks.gpu` needs on a machine with no network."""

import math
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import snapshot_download
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.common import photos_in
from benchmarks.gpu.parts import TEACHER
from benchmarks.gpu.unpack import ROOT, piece_name

_WITH_THE_DRIVER = {"torch", "torchvision"}  # the machine has its own, with all that they need
_FOR_TESTS = ["hypothesis", "pytest"]
_GLIBC = range(17, 40)  # pip takes only the manylinux versions that are named


def wheels_needed(installed_there: list[str], python: str) -> list[str]:
    """Return `name==version` for what nslabels needs and the other machine lacks, at the versions installed here.

    `installed_there` is lines of `pip freeze`, or bare names, which are taken to be new enough.
    """
    there = {canonicalize_name(line.partition("==")[0]): line.partition("==")[2] for line in installed_there}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    waiting = [(Requirement(line), "") for line in [*project["dependencies"], *_FOR_TESTS]]
    needed: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    while waiting:
        requirement, extra = waiting.pop()
        name = canonicalize_name(requirement.name)
        target = {"python_version": python, "python_full_version": f"{python}.0", "extra": extra}
        if name in _WITH_THE_DRIVER or (requirement.marker and not requirement.marker.evaluate(target)):
            continue
        if name not in there or (there[name] and not requirement.specifier.contains(there[name], prereleases=True)):
            needed[name] = metadata.version(name)
        for each in {"", *requirement.extras}:
            if (name, each) not in seen and (name in needed or each):
                seen.add((name, each))
                waiting += [(Requirement(line), each) for line in metadata.requires(name) or []]
    return [f"{name}=={version}" for name, version in sorted(needed.items())]


def write_pieces(contents: dict[str, Path], out: Path, piece_bytes: int) -> list[Path]:
    """Write one archive of these files and folders, by their names in it, cut into pieces."""
    out.mkdir(parents=True, exist_ok=True)
    for old in out.glob("pack-*-of-*"):
        old.unlink()
    pieces = []
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1, dereference=True) as tar:
            for name, path in contents.items():
                tar.add(path, name)
        count = math.ceil(archive.tell() / piece_bytes)
        archive.seek(0)
        for number in range(1, count + 1):
            data = archive.read(piece_bytes)
            pieces.append(out / piece_name(number, count, data))
            pieces[-1].write_bytes(data)
    return pieces


def _download_wheels(wheels: list[str], python: str, folder: Path) -> None:
    folder.mkdir()
    platforms = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
    line = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    line += [f"--python-version={python}", *(f"--platform={platform}_x86_64" for platform in platforms)]
    if wheels:
        subprocess.run([*line, *wheels], check=True)


def _weights() -> dict[str, Path]:
    """Return the teacher's files, by their places in a cache of the hub."""
    snapshot = Path(snapshot_download(f"timm/{TEACHER}", allow_patterns=["config.json", "model.safetensors"]))
    repository = snapshot.parents[1]
    files = [snapshot / "config.json", snapshot / "model.safetensors", repository / "refs" / "main"]
    return {f"hub/{file.relative_to(repository.parent)}": file for file in files}


def main(
    photos: Annotated[Path, typer.Argument(help="A folder of ImageNet-size JPEGs.")],
    cifar: Annotated[Path | None, typer.Option(help="CIFAR-10, as train/CLASS/ and test/CLASS/.")] = None,
    have: Annotated[Path | None, typer.Option(help="The other machine's `pip freeze`. Default: only torch.")] = None,
    also: Annotated[
        list[str] | None, typer.Option(help="Another wheel, such as DALI's and each that it needs.")
    ] = None,
    python: Annotated[str, typer.Option(help="The other machine's Python, on x86-64 Linux.")] = "3.12",
    limit: Annotated[int, typer.Option(help="How many of the photos to take.")] = 250,
    piece_mb: Annotated[int, typer.Option(help="The size of each file, for a link that limits it.")] = 55,
    out: Path = Path("pack"),
) -> None:
    wheels = wheels_needed(have.read_text().split() if have else [], python) + (also or [])
    contents = {f"photos/{number}{photo.suffix}": photo for number, photo in enumerate(photos_in(photos)[:limit])}
    if not contents:
        raise typer.BadParameter(f"{photos} has no photos.")
    if cifar:
        contents |= {f"cifar/{split}": cifar / split for split in ("train", "test")}
    with tempfile.TemporaryDirectory() as temporary:
        _download_wheels(wheels, python, Path(temporary, "wheels"))
        pieces = write_pieces(contents | _weights() | {"wheels": Path(temporary, "wheels")}, out, piece_mb * 10**6)
    megabytes = sum(piece.stat().st_size for piece in pieces) / 1e6
    print(f"Packed {len(wheels)} wheels, {TEACHER} and the images into {len(pieces)} files, {megabytes:,.0f} MB.")
    print(f"Copy {out} and this checkout to the machine, and run there: make gpu-offline PACK={out}")


if __name__ == "__main__":
    typer.run(main)
