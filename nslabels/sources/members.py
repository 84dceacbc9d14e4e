"""The files in a zip or tar archive. Nothing is ever extracted."""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nslabels.errors import NslabelsError, first_line
from nslabels.pixels.unusable import Unusable

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, KeyError)


def members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Each file's name, size and reader, in stored order. A reader raises `Unusable`."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for info in zipped.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        yield _tidy(_zip_name(info)), info.file_size, partial(_read, zipped, info)
            return
        with tarfile.open(path) as tar:
            for member in tar:
                if not member.isdir():
                    yield _tidy(member.name), member.size, partial(_read, tar, member)
            # tarfile takes a file cut off between two members for a whole one.
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it ends too early")
    except _DAMAGE as error:
        raise NslabelsError(f"Can't read the archive {path}: {first_line(error)}. Fetch or pack it again.") from None


def _read(archive: zipfile.ZipFile | tarfile.TarFile, member: Any) -> bytes:
    try:
        file = archive.open(member) if isinstance(archive, zipfile.ZipFile) else archive.extractfile(member)
        return file.read() if file else b""
    except _DAMAGE as error:
        raise Unusable(f"can't be read from its archive: {first_line(error)}") from None


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    flagged, from_unix = info.flag_bits & 0x800, info.create_system == 3
    return os.fsdecode(info.filename.encode("cp437")) if from_unix and not flagged else info.filename


def _tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
