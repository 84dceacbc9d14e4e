"""Finding the files that a list names, when its paths lack an extension or a folder, or are another machine's."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from urllib.parse import unquote

from nslabels.io.cells import clean_name
from nslabels.io.class_files import plain_id
from nslabels.io.paths import is_image_path
from nslabels.options.images import Split
from nslabels.sources import layout, splits

_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=|upload/)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before a file's name
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")


class AmbiguousPath(ValueError):
    """More than one file fits the path in row `row`."""

    def __init__(self, row: int, files: Sequence[str]) -> None:
        super().__init__(" or ".join(sorted(files)[:3]))
        self.row = row


def is_label_studio(path: str) -> bool:
    return bool(_LABEL_STUDIO.match(path))


def is_absolute(path: str) -> bool:
    return bool(_ABSOLUTE.match(path.replace("\\", "/")))


def plain_path(path: str) -> str:
    """Return a path as it is written in a list with forward slashes, and a file's URL as its path."""
    path = path.replace("\\", "/")
    if found := _LABEL_STUDIO.match(path) or re.match("file://", path):
        return "/" + unquote(path[found.end() :]).lstrip("/")
    return path


def _fold(name: str) -> str:
    return clean_name(name).casefold()


def _keys(name: str) -> set[str]:
    """Return the ways that a list may name a file: with its extension or without, in any case and Unicode form."""
    folded = _fold(name)
    stem = os.path.splitext(folded)[0]
    return {folded, stem, plain_id(stem)} if is_image_path(name) else {folded}  # a spreadsheet turns 007 into 7


class DiskLookup:
    """Finds a file whose path looks like a given one. It lists each folder once."""

    def __init__(self) -> None:
        self._listing = cache(self._list)
        self._folder = cache(self._find_folder)

    def find(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        found = self._folder(folder)
        return [] if found is None else list(filter(os.path.isfile, self._children(found, name)))

    def _find_folder(self, path: str) -> str | None:
        if os.path.isdir(path):
            return path
        parent, name = os.path.split(path)
        found = self._folder(parent) if name and parent.count("/") < 200 else None
        twins = list(filter(os.path.isdir, self._children(found, name))) if found else []
        return twins[0] if len(twins) == 1 else None

    def _children(self, folder: str, name: str) -> list[str]:
        twins = self._listing(folder).get(_fold(name), [])
        same_case = [twin for twin in twins if clean_name(twin).startswith(clean_name(name))]
        return [os.path.join(folder, twin) for twin in same_case or twins]

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        try:
            return _by_key(os.listdir(folder))
        except OSError:
            return {}


def _by_key(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in paths:
        for key in _keys(path.rpartition("/")[2]):
            found[key].append(path)
    return found


class FileIndex:
    """Image files by their names, for matching a list's paths by how they end."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_key = _by_key(paths)
        self._by_ending: dict[str, dict[tuple[str, ...], list[str]]] = {}

    def has_name(self, written: str) -> bool:
        return bool(self._key(plain_path(written).rpartition("/")[2], is_label_studio(written)))

    def match(
        self,
        written: Sequence[str],
        base: str,
        roles: Sequence[Split | None],
        labels: Sequence[str | None],
        trusted: bool,
    ) -> list[str | None]:
        """Return the file that each path names, or None. Raises `AmbiguousPath`.

        A path may lack leading folders. It may have others in their place if all the paths share those, and then its
        name alone is enough only if the list is `trusted` to be about these files. Where several files fit, those
        nearest to the list's folder `base` and in the row's own split and class win.
        """
        paths = [posixpath.normpath(plain_path(path)) for path in written]
        shared = os.path.commonprefix([path.split("/")[:-1] for path in paths])  # noqa: RUF071 (these are lists)
        found: list[str | None] = []
        for row, path in enumerate(paths):
            uploaded = is_label_studio(written[row])
            files = self._candidates(path, len(shared), trusted or uploaded, uploaded)
            if len(files) > 1:
                files = _preferred(files, posixpath.join(base, path), base, roles[row], labels[row])
            if len(files) > 1:
                raise AmbiguousPath(row, files)
            found.append(files[0] if files else None)
        return _without_strays(found, paths, base, roles)

    def _key(self, name: str, uploaded: bool) -> str | None:
        names = [name]
        if uploaded:
            original = _UPLOAD_PREFIX.sub("", name)
            names += [original, original.replace("_", " ")]
        return next((key for key in map(_fold, names) if key in self._by_key), None)

    def _candidates(self, path: str, shared: int, trusted: bool, uploaded: bool) -> list[str]:
        """Return the files whose paths have the longest ending in common with `path`."""
        *folders, name = path.split("/")
        key = self._key(name, uploaded)
        if key is None:
            return []
        endings = self._endings(key)
        for dropped in range(shared + 1):
            files = endings.get(tuple(map(_fold, folders[dropped:])), [])
            if any(folder not in ("", "..") for folder in folders[:dropped]):
                kept = len(folders) - dropped
                files = [file for file in files if _may_have_moved(file, kept, folders[dropped - 1], path, trusted)]
            if files:
                return files
        return []

    def _endings(self, key: str) -> dict[tuple[str, ...], list[str]]:
        """Return the files of one name by each run of folders that their paths end in."""
        if key in self._by_ending:
            return self._by_ending[key]
        endings = defaultdict(list)
        for file in self._by_key[key]:
            folders = tuple(map(_fold, file.split("/")[:-1]))
            for start in range(len(folders) + 1):
                endings[folders[start:]].append(file)
        if len(self._by_key[key]) > 4:  # a name such as 0001.jpg, which many rows will ask for
            self._by_ending[key] = endings
        return endings


def _may_have_moved(file: str, kept: int, dropped: str, path: str, trusted: bool) -> bool:
    """Tell whether `file` can be `path`, of which it has only the last `kept` folders, below the folder `dropped`."""
    above = file.split("/")[: -kept - 1]
    if above and splits.role_of(dropped) and splits.role_of(above[-1]) not in (None, splits.role_of(dropped)):
        return False
    return trusted or (kept > 0 and (is_absolute(path) or not above))


def role_of_path(path: str) -> Split | None:
    """Return the split that the first of a path's names to mention one stands for."""
    return next(filter(None, map(splits.role_of, path.split("/"))), None)


def _preferred(files: list[str], as_written: str, base: str, role: Split | None, label: str | None) -> list[str]:
    name = as_written.rpartition("/")[2]
    preferences: list[Callable[[str], bool]] = [
        lambda file: _fold(layout.folder_of(file)) == _fold(layout.folder_of(as_written)),
        lambda file: not any(map(layout.is_masks, file.split("/")[:-1])),
        lambda file: file.startswith(f"{base}/"),
        lambda file: role_of_path(layout.folder_of(file)) == (role or "labeled"),
        lambda file: label in [clean_name(name) for name in file.split("/")[:-1]],
        lambda file: file.rpartition("/")[2].startswith(name),
    ]
    for prefers in preferences:
        files = list(filter(prefers, files)) or files
    return files


def _without_strays(
    found: list[str | None], paths: list[str], base: str, roles: Sequence[Split | None]
) -> list[str | None]:
    """Drop matches that are out of line with most, so that a missing `train/5.jpg` is not taken for `test/5.jpg`."""
    folders = {row: layout.folder_of(file) for row, file in enumerate(found) if file}
    written = {row: layout.folder_of(posixpath.join(base, paths[row])) for row in folders}
    elsewhere = {row for row, folder in folders.items() if _fold(folder) != _fold(written[row])}
    own_roles = {row: role_of_path(folder) for row, folder in folders.items()}
    other_split = {row for row, role in own_roles.items() if role and roles[row] and role != roles[row]}
    strays = set()
    if 2 * len(elsewhere) < len(folders):
        strays |= elsewhere
    if 2 * len(other_split) < len(folders):
        strays |= {row for row in other_split & elsewhere if "test" in (own_roles[row], roles[row])}
    return [None if row in strays else file for row, file in enumerate(found)]
