"""Writing a command's result so that it appears whole or not at all: as a table, or as images in class folders."""

import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
from PIL import Image

from nslabels import fs
from nslabels.errors import require
from nslabels.io import cells, decode, table_writer
from nslabels.io.image_files import read_file
from nslabels.io.paths import is_image_path
from nslabels.limits import BadImage
from nslabels.store.failures import Failure
from nslabels.store.reader import File

# What would lead out of the folder, hide a file, or be refused on Windows.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$')
_MAX_NAME = 200  # bytes, which leaves room for a number and a suffix


@contextmanager
def staged(path: Path, *, folder: bool, overwrite: bool) -> Iterator[Path]:
    """Yield a place to write a file or `folder`, which is moved to `path` at the end.

    Only with `overwrite` does it replace a file. It never replaces a folder that holds anything.
    """

    def require_free() -> None:
        if path.is_dir():
            empty = folder and not any(path.iterdir()) and path != Path.cwd()
            require(empty, f"The folder {path} exists. Remove it, or choose another path.")
        elif path.exists():
            require(not folder, f"{path} is a file, and this writes a folder. Choose another path.")
            require(overwrite, f"{path} exists. Pass --overwrite, or choose another path.")

    require_free()
    with tempfile.TemporaryDirectory(prefix=".nslabels-", dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        yield draft
        require_free()  # the work may have taken hours
        draft.replace(path)


def write_table(rows: pa.RecordBatchReader, file: Path, format: str) -> int:
    """Write rows as `csv` or `parquet`, and return how many there were."""
    if format == "parquet":
        with file.open("wb") as binary:
            return table_writer.write_parquet(rows, binary)
    # Without the byte-order mark, Excel garbles accents and CJK.
    with file.open("w", encoding="utf-8-sig", newline="") as text:
        return table_writer.write_csv(rows, text, cells.RISKS)


def portable(file: File) -> bytes | Failure:
    """Return bytes that any decoder shows as we do: a plain JPEG as it is, and all else as an RGB PNG."""
    if file.plain:
        return file.data
    buffer = io.BytesIO()
    try:
        image = decode.decode(file.data, file.whites)
    except BadImage as error:
        return Failure(file.path, str(error), file.id)
    image.info.clear()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class ClassFolders:
    """Fills a new folder with one sub-folder for each class. Local files are linked to, unless we `copy`."""

    def __init__(self, root: Path, *, copy: bool) -> None:
        root.mkdir()
        self._root = root
        self._copy = copy
        self._folders: dict[tuple[str, str], Path] = {}
        self._clashes = count(2)

    def add(self, label: str, path: str, data: bytes | None, below: str = "") -> str:
        """Put an image in its class's folder, and return its path from the root.

        `data` is None if the image is the file `path`. It keeps its name, with a number if another has that name.
        """
        if data is None and (self._copy or fs.is_remote(path)):
            data = read_file(path)
        name = posixpath.basename(path)
        stem, suffix = os.path.splitext(name) if is_image_path(name) else (name, _suffix(data or read_file(path)))
        folder = self._folder(below, label)
        target = folder / f"{_safe(stem)}{suffix}"
        while os.path.lexists(target):
            target = folder / f"{_safe(stem)}-{next(self._clashes)}{suffix}"
        if data is None:
            target.symlink_to(path)
        else:
            target.write_bytes(data)
        return target.relative_to(self._root).as_posix()

    def _folder(self, below: str, label: str) -> Path:
        if (below, label) not in self._folders:
            folder = self._root / below / _safe(label)
            while folder.exists():  # two names can be one to the file system, such as Cat and cat
                folder = self._root / below / f"{_safe(label)}-{next(self._clashes)}"
            folder.mkdir(parents=True)
            self._folders[below, label] = folder
        return self._folders[below, label]


def _safe(name: str) -> str:
    """Return a name that can be a file's or a folder's, with any character that can't be in one as in a URL."""
    escaped = _UNSAFE.sub(lambda found: quote(found[0], safe="").replace(".", "%2E"), name)
    return escaped.encode()[:_MAX_NAME].decode(errors="ignore") or "_"


def _suffix(data: bytes) -> str:
    """Return the usual suffix for an image that has no file name, such as a dataset's row."""
    with suppress(OSError), Image.open(io.BytesIO(data)) as image:
        return ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower().replace("jpeg2000", "jp2")
    return ".tif"  # Pillow can't open some deep TIFFs that nslabels reads
