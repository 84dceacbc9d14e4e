"""Setting nslabels up from a pack, with no network and without changing the machine's own Python."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]


def piece_name(number: int, count: int, data: bytes) -> str:
    """Return the name of a piece of the pack's archive. It shows whether one is missing or damaged."""
    return f"pack-{number:03}-of-{count:03}-{hashlib.sha256(data).hexdigest()[:12]}"


def extract(pack: Path, target: Path) -> None:
    pieces = sorted(pack.rglob("pack-*-of-*"), key=lambda piece: piece.name)
    if not pieces:
        sys.exit(f"{pack} holds no pack. Make one with `make pack`.")
    with tempfile.TemporaryFile() as archive:
        for number, piece in enumerate(pieces, 1):
            data = piece.read_bytes()
            if piece.name != piece_name(number, len(pieces), data):
                sys.exit(f"{piece} is damaged, or another piece is missing or left over. Copy the pack again.")
            archive.write(data)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as contents:
            contents.extractall(target, filter="data")


def unpack(pack: Path, target: Path) -> tuple[Path, dict[str, str]]:
    """Return a folder with this checkout's code as one package, and the environment to run it in."""
    extract(pack, target)
    site = target / "site"
    if wheels := sorted(target.glob("wheels/*.whl")):
        install = "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site
        subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
    code = target / "code"
    for source in ("nslabels", "benchmarks", "tests"):
        shutil.copytree(ROOT / source, code / source)
    for source in ("trainer", "cli"):
        shutil.copytree(ROOT / source, code / "nslabels" / source)
    shutil.copy(ROOT / "pyproject.toml", code)
    paths = filter(None, [str(code), str(site), os.environ.get("PYTHONPATH")])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(target / "hub"), "PYTHONPATH": os.pathsep.join(paths)}
    return code, os.environ | offline
