"""Folders of image files: flat, nested, or one sub-folder for each class."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nslabels import fs
from nslabels.errors import require
from nslabels.sources import layout
from nslabels.sources.entries import Entry, ReadOptions, Source


def read_folder(path: Path, reading: ReadOptions, skip: Path) -> Source:
    """An image's class is the name of the first folder below `path`. `skip` is the store, should it be inside."""
    reading.allow_only("a folder of images")
    if path.is_file():
        require(layout.is_image(path.name), f"{path} is not an image, a list of images, an archive or a dataset.")
        require(not reading.needs_labels, "A single file has no class. Add the folder that holds the class folders.")
        entry = layout.entry(path.name, None, False)
        return Source(location=str(path.parent), loose=True, entries=[entry], total=1)
    return _images(str(path), lambda: walk(path, skip), reading, {})


def read_remote_folder(folder: str, reading: ReadOptions) -> Source:
    reading.allow_only("a folder on S3")
    fs.require_bucket(folder)
    require(
        not fs.is_file(folder),
        f"{folder} is a file. From S3, add a folder of images; or download a list, whose paths may start with s3://.",
    )
    stamps = {name: (size, mtime) for name, size, mtime in fs.items(folder)}
    return _images(folder, stamps.keys, reading, stamps)


def _images(
    folder: str, names: Callable[[], Iterable[str]], reading: ReadOptions, stamps: dict[str, tuple[int, int]]
) -> Source:
    # Counting first gives the progress bar its total, and finds a wrong folder before anything is written.
    ignored, folders = Counter[str](), Counter[str | None]()
    for name in names():
        if layout.is_image(name):
            folders[layout.first_folder(name)] += 1
        else:
            ignored[layout.kind_of(name)] += 1
    layout.require_images(folder, folders.total(), ignored)
    if reading.needs_labels:
        layout.require_classes(folder, folders, "Add each of them on its own.")

    def entries() -> Iterator[Entry]:
        for name in filter(layout.is_image, names()):
            entry = layout.entry(name, layout.first_folder(name), reading.needs_labels)
            entry.stamp = stamps.get(name)
            yield entry

    return Source(location=folder, loose=True, entries=entries(), total=folders.total(), whole=("",), ignored=ignored)


def walk(folder: Path, skip: Path, base: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Each file's path below the top folder, in name order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above or real == skip:
        return
    with os.scandir(folder) as found:
        children = sorted(found, key=lambda child: child.name)
    for child in children:
        if child.is_dir():
            yield from walk(Path(child), skip, f"{base}{child.name}/", (*above, real))
        elif child.is_file() or not os.path.exists(child):  # a broken link is a failure; a pipe would hang us
            yield base + child.name
