"""What the names in a folder or an archive mean: which files are images, of which split, and of which class."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from nslabels.errors import NslabelsError, listing, require
from nslabels.io.cells import class_name
from nslabels.io.paths import EXTENSIONS, escaped
from nslabels.sources import splits
from nslabels.sources.entries import Entry, ReadOptions

HIDDEN = "(hidden)"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Folders that only hold images. The first are never classes, and the second are not unless beside some.
_CONTAINER = re.compile(r"(all[ _-]?|jpe?g[ _-]?|png[ _-]?)?(images?|imgs?)|data(set)?", re.IGNORECASE)
_LONE_CONTAINER = re.compile(
    r"(images?|imgs?|batch|shard|chunk|fold|part|split|set|subset)[ _-]?\d+|.*[ _-]images([ _-]part)?[ _-]?\d+"
    r"|photos|pictures|pics|files|raw|all|jpe?g|png|frames",
    re.IGNORECASE,
)
_MASKS = re.compile(r"masks?|labels?|annotations?|segmentation.*|ground[ _-]?truth|gt|trimaps", re.IGNORECASE)
_NAME_AND_NUMBER = re.compile(r"([^\W\d_](?:\D*[^\W\d_])?)[\s._-]*\(?\d+\)?|\d+[\s._-]+([^\W\d_]\D*)")
_CAMERA_PREFIX = re.compile(
    r".|img|images?|dsc[a-z]?|pxl|dji|gopr|cimg|imag|mg|pict?|photo|picture|frame|screenshot|scan|tile|file|sample|cam"
    r"|camera|vid|copy|download|untitled|left|right",
    re.IGNORECASE,
)

Parts = tuple[str, ...]  # the names along a folder's path


def kind_of(name: str) -> str:
    """Return a file's extension, or `HIDDEN`, given its path below the top."""
    if name.startswith(".") or "/." in name or not _CLUTTER.isdisjoint(name.split("/")):
        return HIDDEN
    _, dot, ending = name.rpartition(".")
    return escaped(dot + ending.lower()) if dot and "/" not in ending else "(no extension)"


def is_image(name: str) -> bool:
    return kind_of(name) in EXTENSIONS


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES) and kind_of(name) != HIDDEN


def is_masks(folder_name: str) -> bool:
    return bool(_MASKS.fullmatch(folder_name))


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def entry(path: str) -> Entry:
    """Return a file's entry, with no label yet."""
    problem = None if escaped(path) == path else "its name is not valid UTF-8: rename it"
    return Entry(escaped(path), None, problem=problem)


def require_images(where: object, count: int, ignored: Counter[str]) -> None:
    others = f" It holds only: {listing(f'{n:,} {kind}' for kind, n in ignored.most_common())}." if ignored else ""
    require(count, f"There are no image files in {where}.{others}")


@dataclass
class Folder:
    """What a folder's path says of the images that lie directly in it."""

    count: int
    names: Parts  # along its path, but for archives and split folders
    split: str | None = None
    split_folder: str | None = None  # the path of the folder or archive that is that split
    holds_masks: bool = False
    label: str | None = None


def find_splits(counts: Mapping[str, int], reading: ReadOptions) -> dict[str, Folder]:
    """Return each folder with its split, given how many images lie directly in it."""
    paths = {folder: tuple(folder.split("/")) if folder else () for folder in counts}
    children = defaultdict[Parts, set[str]](set)
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    split_folders: set[Parts] = set()
    mask_folders: set[Parts] = set()
    for parent, names in children.items():
        if len(_without_archives(parent)) + 1 != reading.class_level or all(map(is_archive, names)):
            below = {name: children.get((*parent, name), set()) for name in names}
            split_folders.update((*parent, name) for name in _split_children(below))
        if any(map(_CONTAINER.fullmatch, names)):
            mask_folders.update((*parent, name) for name in names if is_masks(name))
    asked = reading.split
    if asked and not splits.matching(asked, (parts[-1] for parts in split_folders)):
        named = {(*parent, name) for parent, names in children.items() for name in names if _is_called(name, asked)}
        split_folders = named or split_folders
    else:
        named = set()

    folders = {}
    for folder, parts in paths.items():
        above = [parts[: depth + 1] for depth in range(len(parts))]
        own = {asked if each in named else _split_name(each[-1]): each for each in above if each in split_folders}
        split = splits.most_held_out(own)
        folders[folder] = Folder(
            count=counts[folder],
            names=_without_archives(each[-1] for each in above if each not in split_folders),
            split=split,
            split_folder="/".join(own[split]) if split else None,
            holds_masks=not mask_folders.isdisjoint(above),
        )
    return folders


def _split_children(below: Mapping[str, Collection[str]]) -> list[str]:
    """Return those of some sibling folders that are splits. `below` has each one's own sub-folders.

    `train` is also a vehicle and `test_tube` a class, so one name alone proves little.
    """
    roles = {name: role for name in below if (role := splits.role_of(name))}
    plain = {role for name, role in roles.items() if not splits.other_words(name)}
    if "labeled" in plain and plain & {"val", "test"}:
        return [name for name in roles if not splits.other_words(name) or below[name] or is_archive(name)]
    if len(set(roles.values())) > 1 and 2 * len(roles) >= len(below):
        alike = len({tuple(splits.other_words(name)) for name in roles}) == 1
        if alike or all(below[name] or is_archive(name) for name in roles):
            return list(roles)
    with_folders = {name for name in below if below[name] and not all(map(_CONTAINER.fullmatch, below[name]))}
    return [
        name
        for name in roles.keys() & with_folders
        if not splits.other_words(name) and (len(with_folders) == 1 or not below.keys().isdisjoint(below[name]))
    ]


def _is_called(name: str, split: str) -> bool:
    return name == split or (is_archive(name) and split.lower() in splits.words(name))


def _split_name(name: str) -> str:
    """Return a split's name given its folder's. Shards such as `train-0001.tar` go by the word that they share."""
    return next(filter(splits.role_of, splits.words(name)), name) if is_archive(name) else name


def _without_archives(names: Iterable[str]) -> Parts:
    return tuple(name for name in names if not is_archive(name))


class AmbiguousLayout(NslabelsError):
    """More than one level of folders could be the classes."""


def find_classes(where: object, folders: Mapping[str, Folder], reading: ReadOptions, notes: list[str]) -> None:
    """Give each folder the `label` that its path means. Raises `AmbiguousLayout`."""
    if level := reading.class_level:
        for path, folder in folders.items():
            names = _without_archives(filter(None, path.split("/")))
            if len(names) >= abs(level):
                folder.label = names[level - 1 if level > 0 else level]
        return
    by_split = defaultdict[str | None, dict[str, Folder]](dict)
    for path, folder in folders.items():
        if not folder.holds_masks:
            by_split[folder.split][path] = folder
    known = set(reading.known_classes)
    trained = False
    for split in sorted(by_split, key=lambda name: splits.role_of(name or "") != "labeled"):
        some = by_split[split]
        try:
            labels = _class_folders(where, some, known, notes)
        except AmbiguousLayout:
            if not trained or (split and splits.role_of(split) != "unlabeled"):
                raise
            continue  # these images are not added as labelled ones
        found = {class_name(label) for label in labels.values()}
        if trained and len(found) == 1 and not found <= known:
            continue  # as in `test/unknown/`, which some loaders need
        for path, label in labels.items():
            some[path].label = label
        if split and splits.role_of(split) == "labeled":
            known |= found
            trained |= bool(found)


def _class_folders(where: object, folders: Mapping[str, Folder], known: set[str], notes: list[str]) -> dict[str, str]:
    """Return the name of the class folder above each folder of one split, where it has one."""
    paths = _without_containers({path: folder.names for path, folder in folders.items()}, known)
    depth = max(map(len, paths.values()), default=0)
    levels = [{class_name(names[level]) for names in paths.values() if len(names) > level} for level in range(depth)]
    fitting = [level for level, names in enumerate(levels) if 2 * len(names & known) >= len(names)]
    if len(fitting) == 1:
        level = fitting[0]
        if above := next((names for names in levels[:level] if len(names) > 1), None):
            notes.append(f"The class folders in {listing(sorted(map(escaped, above)), 5)} are taken together.")
    else:
        level = next((level for level, names in enumerate(levels) if len(names) > 1), 0)  # those above only wrap it
        direct = {names[level] for names in paths.values() if len(names) == level + 1}
        nested = {path: names for path, names in paths.items() if len(names) > level + 1}
        if nested:
            in_nested = sum(folders[path].count for path in nested)
            total = sum(folders[path].count for path in paths)
            if 2 * in_nested > total or not direct.issuperset(names[level] for names in nested.values()):
                raise _ambiguous(where, paths)
            notes.append(f"Images in sub-folders of a class, such as {escaped(min(nested))}, count as that class.")
    labels = {path: names[level] for path, names in paths.items() if len(names) > level}
    in_classes = sum(folders[path].count for path in labels)
    is_minor = 2 * in_classes <= sum(folder.count for folder in folders.values())
    if is_minor and not fitting and len(set(labels.values())) == 1:
        return {}  # one folder beside the images, such as their thumbnails
    return labels


def _without_containers(paths: dict[str, Parts], known: set[str]) -> dict[str, Parts]:
    """Drop the names that only say that a folder holds images. Paths with no other name are left out."""
    siblings = defaultdict[Parts, set[str]](set)
    for names in paths.values():
        for depth, name in enumerate(names):
            siblings[names[:depth]].add(name)

    def only_hold_images(names: set[str]) -> bool:
        if len(names) == 1 and splits.role_of(name := min(names)) and not splits.other_words(name):
            return True
        return all(_CONTAINER.fullmatch(name) or _LONE_CONTAINER.fullmatch(name) for name in names)

    lone = {parent for parent, names in siblings.items() if only_hold_images(names)}
    kept = {
        path: tuple(
            name
            for depth, name in enumerate(names)
            if class_name(name) in known or not (_CONTAINER.fullmatch(name) or names[:depth] in lone)
            if names[depth - 1 : depth] != (name,)  # unpacking an archive often makes `cat/cat/`
        )
        for path, names in paths.items()
    }
    return {path: names for path, names in kept.items() if names}


def _ambiguous(where: object, paths: Mapping[str, Parts]) -> AmbiguousLayout:
    lines = [f"The folders in {where} are nested, so more than one level could be the classes. Choose one:"]
    literal = {path: _without_archives(path.split("/")) for path in paths}
    for level in range(min(max(map(len, literal.values())), 8)):
        names = {parts[level] for path, parts in literal.items() if len(parts) > level and parts[level] in paths[path]}
        if names:
            lines.append(f"  --class-level {level + 1}: {listing(sorted(map(escaped, names)), 6)}")
    if len(set(map(len, literal.values()))) > 1:
        lines.append("  --class-level -1: the folder that each image is in")
    return AmbiguousLayout("\n".join(lines))


def class_in_name(name: str, pattern: str | None) -> str | None:
    """Return the class in a file's name: what `pattern` finds, or else the words beside its number."""
    base = name.rpartition("/")[2]
    stem = os.path.splitext(base)[0]
    found = re.search(pattern, base) if pattern else _NAME_AND_NUMBER.fullmatch(class_name(stem))
    if not found:
        return None
    return next(filter(None, found.groups()), None) if found.groups() else found[0]


def names_hold_classes(names: Collection[str], known: Collection[str]) -> bool:
    """Tell whether files are named for their classes, like `cat.12.jpg`, rather than by a camera."""
    counts = Counter(class_in_name(name, None) for name in names)
    unnamed = counts.pop(None, 0)
    if unnamed > len(names) / 20 or not counts:
        return False
    if all(label in known for label in counts):
        return True
    generic = any(_CAMERA_PREFIX.fullmatch(str(label)) or str(label).lower() in ("train", "test") for label in counts)
    return not generic and 1 < len(counts) <= len(names) / 2
