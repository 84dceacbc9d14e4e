"""Folders of image files, on this machine or on S3."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.io.paths import escaped
from nslabels.io.text import InputFile
from nslabels.sources import layout
from nslabels.sources.entries import Entry
from nslabels.sources.tree import Tree

MAX_DEPTH = 100


class FolderTree(Tree):
    """A folder on this machine. `skip` is the store, should it be inside."""

    def __init__(self, path: Path, skip: Path) -> None:
        super().__init__(str(path), str(path), loose=True)
        self._path = path
        self._skip = skip
        # Counting first gives the progress bar its total, and finds a wrong folder before anything is written.
        for name in self.names():
            self.count(name)

    def names(self) -> Iterator[str]:
        return walk(self._path, self._skip)

    def file(self, name: str) -> InputFile:
        return InputFile(self._path / name)

    def entries(self, folders: set[str], wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entry]]:
        return ((name, layout.entry(name)) for name in self.names() if wanted(name) and layout.is_image(name))


class RemoteTree(Tree):
    """A folder on S3. It is listed again for each pass, since a listing may be too large to hold."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder, folder, loose=True)
        fs.require_bucket(folder)
        require(
            not fs.is_file(folder),
            f"{folder} is a file. From S3, add a folder of images; or download a list, whose paths may start with "
            "s3://.",
        )
        for name in self.names():
            self.count(name)

    def names(self) -> Iterator[str]:
        return (item.name for item in self._items())

    def file(self, name: str) -> InputFile:
        return InputFile(Path(name), fs.read(f"{self.location}/{name}"))

    def entries(self, folders: set[str], wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entry]]:
        for name, size, mtime in self._items():
            if wanted(name) and layout.is_image(name):
                yield name, Entry(name, None, stamp=(size, mtime))

    def _items(self) -> Iterator[fs.Item]:
        from nslabels import s3  # slow to import

        return s3.walk(self.location)


def walk(folder: Path, skip: Path, base: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield each file's path below the top folder, in name order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above or real == skip:
        return
    if len(above) > MAX_DEPTH:
        raise NslabelsError(f"The folders in {above[0]} are nested more than {MAX_DEPTH} deep. Add a lower one.")
    try:
        with os.scandir(folder) as found:
            children = sorted(found, key=lambda child: child.name)
    except OSError as error:
        if base and layout.kind_of(base) == layout.HIDDEN:
            return
        raise NslabelsError(f"Can't list the folder {escaped(str(folder))}: {error.strerror}.") from None
    for child in children:
        if child.is_symlink():
            is_folder = os.path.isdir(child)
            is_file = os.path.isfile(child) or not os.path.exists(child)  # a broken link becomes a failure
        else:
            is_folder = child.is_dir()
            is_file = child.is_file()  # a pipe is neither, and would hang us
        if is_folder:
            yield from walk(Path(child), skip, f"{base}{child.name}/", (*above, real))
        elif is_file:
            yield base + child.name
