"""From the paths that a table gives to files, and to images in the store."""

import os
import re
import unicodedata
from itertools import chain
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.errors import require
from nslabels.options.base import Location
from nslabels.threads import map_ahead

COLUMN_NAMES = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image", "img")
_EXTENSIONS = ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .mpo .pgm .png .pnm .ppm .tif .tiff .webp"
EXTENSIONS = frozenset(_EXTENSIONS.split())
IMAGE_SUFFIX = "(?:" + "|".join(map(re.escape, sorted(EXTENSIONS))) + ")"
_SAMPLE = 1000
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


def is_image_path(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in EXTENSIONS


def escaped(path: str) -> str:
    """Return a path with any bytes that are not UTF-8 spelt out."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def absolute(written: pa.ChunkedArray, base: str) -> pa.ChunkedArray:
    """Return paths as the store spells them. Windows separators count as ours."""
    paths = pc.replace_substring(written, "\\", "/")
    joined = pc.binary_join_element_wise(os.path.join(base, ""), paths, "")
    paths = pc.if_else(pc.or_(pc.starts_with(paths, "/"), pc.starts_with(paths, fs.S3)), paths, joined)
    for address in pc.filter(paths, pc.match_substring_regex(paths, r"^s3://[^/]*[:@]"))[:1].to_pylist():
        fs.resolve(address)  # which refuses credentials
    if pc.any(pc.match_substring_regex(paths, r"\./|(^|[^:])//")).as_py():
        paths = pa.chunked_array([list(map(_normal, paths.to_pylist()))], pa.string())
    return paths


def _normal(path: str) -> str:
    scheme = fs.S3 if fs.is_remote(path) else ""
    return scheme + os.path.normpath(path.removeprefix(scheme))


def unslashed(folder: str) -> str:
    return folder.rstrip("/") or "/"


def common_folder(paths: pa.Array | pa.ChunkedArray) -> str:
    """Return the deepest folder above all of `paths`, ending in a separator."""
    ends = pc.min_max(paths).as_py()
    shared = os.path.commonprefix(list(ends.values()))  # noqa: RUF071 (commonpath would break s3://)
    folder: str = shared[: shared.rfind("/") + 1]
    require(folder not in ("", fs.S3), "A list's files must be all on this machine, or all in one bucket. Split it.")
    return folder


def on_disk(path: str) -> str | None:
    """Return the file's path as the disk spells it, if it exists: macOS writes accents as separate marks."""
    others = () if path.isascii() else (unicodedata.normalize(form, path) for form in _FORMS)
    return next(filter(fs.is_file, chain([path], others)), None)


def all_on_disk(paths: list[str]) -> list[str | None]:
    remote = paths and fs.is_remote(paths[0])
    return list(map_ahead(on_disk, paths, fs.READERS) if remote else map(on_disk, paths))


def base_on_disk(written: pa.ChunkedArray, table: Path, root: Location | None) -> str:
    """Return what relative paths start from: `root`, or whichever of the table's and the working folder has them."""
    sample = sample_paths(written)
    return max(
        candidate_bases(table, root), key=lambda base: sum(map(bool, all_on_disk(absolute(sample, base).to_pylist())))
    )


def candidate_bases(table: Path, root: Location | None) -> list[str]:
    require(root is None or fs.is_folder(fs.resolve(root)), f"--root {root} is not a folder.")
    bases = [fs.resolve(root)] if root else [os.path.realpath(table.parent), os.getcwd()]
    require(escaped(bases[0]) == bases[0], f"The path {escaped(bases[0])} is not valid UTF-8. Rename it.")
    return [base for base in bases if escaped(base) == base]


def sample_paths(written: pa.ChunkedArray) -> pa.ChunkedArray:
    return written.take(list(range(0, len(written), max(1, len(written) // _SAMPLE))))
