"""From the paths that a table gives to files, and to images in the store."""

import os
import unicodedata
from itertools import chain
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from nslabels import places
from nslabels.errors import listing, require
from nslabels.relations.session import Connection
from nslabels.store import Location
from nslabels.store.images import Images, prefixes
from nslabels.threads import map_ahead

COLUMN_NAMES = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image", "img")
_SAMPLE = 1000
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


def absolute(written: pa.ChunkedArray, base: str) -> pa.ChunkedArray:
    """Paths as the store spells them. Windows separators count as ours."""
    paths = pc.replace_substring(written, "\\", "/")
    joined = pc.binary_join_element_wise(os.path.join(base, ""), paths, "")
    paths = pc.if_else(pc.or_(pc.starts_with(paths, "/"), pc.starts_with(paths, places.S3)), paths, joined)
    for address in pc.filter(paths, pc.match_substring_regex(paths, r"^s3://[^/]*[:@]"))[:1].to_pylist():
        places.resolve(address)  # which refuses credentials
    if pc.any(pc.match_substring_regex(paths, r"\./|(^|[^:])//")).as_py():
        paths = pa.chunked_array([list(map(_normal, paths.to_pylist()))], pa.string())
    return paths


def _normal(path: str) -> str:
    scheme = places.S3 if places.is_remote(path) else ""
    return scheme + os.path.normpath(path.removeprefix(scheme))


def unslashed(folder: str) -> str:
    return folder.rstrip("/") or "/"


def common_folder(paths: pa.Array | pa.ChunkedArray) -> str:
    """The deepest folder above all of `paths`, ending in a separator."""
    ends = pc.min_max(paths).as_py()
    shared = os.path.commonprefix(list(ends.values()))  # noqa: RUF071 (commonpath would break s3://)
    folder: str = shared[: shared.rfind("/") + 1]
    require(
        folder not in ("", places.S3), "A list's files must be all on this machine, or all in one bucket. Split it."
    )
    return folder


def on_disk(path: str) -> str | None:
    """The file's path as the disk spells it, if it exists: macOS writes accents as separate marks."""
    others = () if path.isascii() else (unicodedata.normalize(form, path) for form in _FORMS)
    return next(filter(places.is_file, chain([path], others)), None)


def all_on_disk(paths: list[str]) -> list[str | None]:
    remote = paths and places.is_remote(paths[0])
    return list(map_ahead(on_disk, paths, places.READERS) if remote else map(on_disk, paths))


def base_on_disk(written: pa.ChunkedArray, table: Path, root: Location | None) -> str:
    """What relative paths start from: `root`, else the table's folder, or the working one if the files are there."""
    sample = _sample(written)
    return max(_bases(table, root), key=lambda base: sum(map(bool, all_on_disk(absolute(sample, base).to_pylist()))))


def base_in_store(db: Connection, images: Images, written: pa.ChunkedArray, table: Path, root: Location | None) -> str:
    """The same, going by which images the store knows. Here paths may also start from a folder that was added."""
    usual = _bases(table, root)
    bases = list(dict.fromkeys(usual + ([] if root else [unslashed(p) for p in prefixes(images.store)])))
    sample = _sample(written)
    tries = [pa.table({"base": pa.repeat(base, len(sample)), "path": absolute(sample, base)}) for base in bases]
    db.register("_tries", pa.concat_tables(tries))
    query = "SELECT base, list(DISTINCT id ORDER BY id) FROM images JOIN _tries USING (path) GROUP BY ALL"
    found = dict(db.execute(query).fetchall())
    if not found:
        return base_on_disk(written, table, root)
    best = [base for base in bases if len(found.get(base, [])) == max(map(len, found.values()))]
    require(
        best[0] in usual or all(found[base] == found[best[0]] for base in best),
        f"The paths in {table} fit the images of more than one folder: {listing(best)}. Name theirs with --root.",
    )
    return best[0]


def _bases(table: Path, root: Location | None) -> list[str]:
    require(root is None or places.is_folder(places.resolve(root)), f"--root {root} is not a folder.")
    return [places.resolve(root)] if root else [os.path.realpath(table.parent), os.getcwd()]


def _sample(written: pa.ChunkedArray) -> pa.ChunkedArray:
    return written.take(list(range(0, len(written), max(1, len(written) // _SAMPLE))))
