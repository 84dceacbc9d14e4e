"""Folders of image files: flat, nested, or one sub-folder for each class."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from nslabels.errors import require
from nslabels.sources import layout
from nslabels.sources.entries import Reading, Source


def read_folder(path: Path, reading: Reading, skip: Path) -> Source:
    """An image's class is the name of the first folder below `path`. `skip` is the store, should it be inside."""
    reading.allow_only("a folder of images")
    if path.is_file():
        require(layout.is_image(path.name), f"{path} is not an image, a list of images, an archive or a dataset.")
        require(not reading.needs_labels, "A single file has no class. Add the folder that holds the class folders.")
        entry = layout.entry(path.name, None, False)
        return Source(location=str(path.parent), loose=True, entries=[entry], total=1)

    # Counting first gives the progress bar its total, and finds a wrong folder before anything is written.
    ignored, folders = Counter[str](), Counter[str | None]()
    for name in walk(path, skip):
        if layout.is_image(name):
            folders[layout.first_folder(name)] += 1
        else:
            ignored[layout.kind_of(name)] += 1
    layout.require_images(path, folders.total(), ignored)
    if reading.needs_labels:
        layout.require_classes(path, folders, "Add each of them on its own.")
    names = filter(layout.is_image, walk(path, skip))
    entries = (layout.entry(name, layout.first_folder(name), reading.needs_labels) for name in names)
    return Source(location=str(path), loose=True, entries=entries, total=folders.total(), whole=("",), ignored=ignored)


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
