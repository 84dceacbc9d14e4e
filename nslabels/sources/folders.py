"""Folders of image files: flat, nested, or one sub-folder for each class."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from nslabels.errors import NslabelsError, listing, require
from nslabels.pixels import EXTENSIONS
from nslabels.sources.entries import Entry, Source, class_name

_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_SPLIT_NAMES = {
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "test",
    "testing",
    "pool",
    "labeled",
    "unlabeled",
}
_HIDDEN = "(hidden)"


def read_folder(path: Path, *, needs_labels: bool, skip: Path) -> Source:
    """An image's class is the name of the first folder below `path`. `skip` is the store, should it be inside."""
    if path.is_file():
        require(_kind(path.name) in EXTENSIONS, f"{path} is not an image, a folder of images or a dataset.")
        require(not needs_labels, "A single file has no class. Add the folder that holds the class folders.")
        return Source(location=str(path.parent), loose=True, entries=[_entry(path.name, False)], total=1, partial=True)

    # Counting first gives the progress bar its total, and finds a wrong folder before anything is written.
    ignored, folders = Counter[str](), Counter[str | None]()
    for name, kind in _walk(path, skip):
        if kind in EXTENSIONS:
            folders[_first_folder(name)] += 1
        else:
            ignored[kind] += 1
    others = f" It holds only: {listing(f'{n:,} {kind}' for kind, n in ignored.most_common())}." if ignored else ""
    require(folders, f"There are no image files in {path}.{others}")
    if needs_labels:
        _require_classes(path, [name for name in folders if name])
    entries = (_entry(name, needs_labels) for name, kind in _walk(path, skip) if kind in EXTENSIONS)
    return Source(location=str(path), loose=True, entries=entries, total=folders.total(), ignored=ignored)


def only_parquet(path: Path, skip: Path) -> bool:
    """Whether a folder holds Parquet files and no image."""
    parquet = False
    for _, kind in _walk(path, skip):
        if kind in EXTENSIONS:
            return False
        parquet |= kind == ".parquet"
    return parquet


def _require_classes(path: Path, names: list[str]) -> None:
    require(
        names,
        f"The images in {path} have no class. Put them in one sub-folder for each class, "
        "or leave out --as to add them to the pool.",
    )
    if len(names) > 1 and {name.lower() for name in names} <= _SPLIT_NAMES:
        raise NslabelsError(
            f"The sub-folders of {path} ({listing(names)}) look like splits, not classes. "
            f"Add each on its own, such as {path / names[0]}."
        )


def _entry(name: str, needs_label: bool) -> Entry:
    printable = os.fsencode(name).decode(errors="backslashreplace")
    if printable != name:
        return Entry(printable, None, problem="its name is not valid UTF-8: rename it")
    folder = _first_folder(name)
    problem = "it is not in a class folder" if needs_label and not folder else None
    return Entry(name, folder and class_name(folder), problem=problem)


def _first_folder(name: str) -> str | None:
    folder, separator, _ = name.partition("/")
    return folder if separator else None


def _kind(name: str) -> str:
    return os.path.splitext(name)[1].lower() or "(no extension)"


def _walk(folder: Path, skip: Path, base: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each file's path below the top folder, and its kind, in name order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above or real == skip:
        return
    with os.scandir(folder) as found:
        children = sorted(found, key=lambda child: child.name)
    for child in children:
        hidden = child.name.startswith(".") or child.name in _CLUTTER
        if child.is_dir():
            for name, kind in _walk(Path(child), skip, f"{base}{child.name}/", (*above, real)):
                yield name, _HIDDEN if hidden else kind
        elif child.is_file() or child.is_symlink():
            yield base + child.name, _HIDDEN if hidden else _kind(child.name)
