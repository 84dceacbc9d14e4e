"""What the names in a folder or an archive mean: which files are images, and of which class."""

import os
from collections import Counter
from collections.abc import Iterable

from nslabels.errors import listing, require
from nslabels.io.cells import class_name
from nslabels.io.paths import EXTENSIONS
from nslabels.limits import check_classes
from nslabels.sources.entries import Entry

_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing", "holdout"}
SPLIT_NAMES |= {"pool", "labeled", "labelled", "unlabeled", "unlabelled"}
HIDDEN = "(hidden)"


def kind_of(name: str) -> str:
    """A file's extension, by its path below the top."""
    if any(part.startswith(".") or part in _CLUTTER for part in name.split("/")):
        return HIDDEN
    return os.path.splitext(name)[1].lower() or "(no extension)"


def is_image(name: str) -> bool:
    return kind_of(name) in EXTENSIONS


def first_folder(name: str) -> str | None:
    folder, separator, _ = name.partition("/")
    return folder if separator else None


def entry(path: str, folder: str | None, needs_label: bool) -> Entry:
    printable = os.fsencode(path).decode(errors="backslashreplace")
    if printable != path:
        return Entry(printable, None, problem="its name is not valid UTF-8: rename it")
    problem = "it is not in a class folder" if needs_label and not folder else None
    return Entry(path, folder and class_name(folder), problem=problem)


def require_images(where: object, count: int, ignored: Counter[str]) -> None:
    others = f" It holds only: {listing(f'{n:,} {kind}' for kind, n in ignored.most_common())}." if ignored else ""
    require(count, f"There are no image files in {where}.{others}")


def looks_like_splits(names: Iterable[str]) -> bool:
    distinct = {name.lower() for name in names}
    return 2 * len(distinct & SPLIT_NAMES) >= max(len(distinct), 3)


def choose_split(where: object, present: list[str], asked: str | None, needs_labels: bool) -> None:
    """Check the split `asked` for against the values `present` in a source's column `split`."""
    require(
        asked is not None or not needs_labels or len(present) < 2,
        f"{where} has several splits in its column `split` ({listing(present)}). Choose one with --split.",
    )
    require(
        asked is None or asked in present,
        f"No row of {where} has {asked} in a column `split`. To say what the images are for, use --as.",
    )


def require_classes(where: object, folders: Iterable[str | None], how_to_choose: str) -> None:
    names = sorted(filter(None, folders))
    require(
        names,
        f"The images in {where} have no class. Put them in one sub-folder for each class, "
        "or leave out --as to add them to the pool.",
    )
    require(
        not looks_like_splits(names),
        f"The sub-folders of {where} ({listing(names)}) look like splits, not classes. {how_to_choose}",
    )
    check_classes(len(names), str(where))
