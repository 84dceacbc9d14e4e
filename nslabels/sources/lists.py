"""A list of image files as a source: a table in a file or in memory, or paths in Python."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from nslabels import fs
from nslabels.errors import NslabelsError, counted, require
from nslabels.io import paths, table_reader
from nslabels.io.cells import class_name
from nslabels.io.paths import escaped
from nslabels.io.text import InputFile
from nslabels.options.images import LABEL_PLACES
from nslabels.sources import layout, locate, splits
from nslabels.sources.entries import Entry, ReadOptions, Source
from nslabels.sources.folders import walk
from nslabels.sources.image_list import ImageList, is_class_file, open_list, read_list
from nslabels.sources.path_labels import PathLabels

_LIST_FOLDERS = {"annotation", "annotations", "labels", "lists", "manifests", "meta", "metadata", "splits", "csv"}
_MAX_SEARCHED = 5_000_000  # files


def read_list_source(table: Any, reading: ReadOptions, store: Path) -> list[Source]:
    """Return the sources in a list. The whole of it is checked before anything is added."""
    reading.refuse("a list of files", "config", "streaming")
    require(
        reading.labels_from in (None, *LABEL_PLACES),
        "For a list, --labels-from takes folders, filenames or none. To name a column, use --label-column.",
    )
    notes: list[str] = []
    reader = open_list(table, reading)
    listed = read_list(reader, reading, _class_files(table), notes, labelled=reading.needs_labels)
    files, missing = _find_files(listed, reading, store, notes)
    first = listed.first_rows(list(files))
    if len(first) < len(files):
        notes.append(
            f"{counted(len(files) - len(first), 'row', 'repeat')} an earlier one in {reader.path.name}. "
            "Each image counts once."
        )
    require(all(escaped(file) == file for file in first), f"A path in {reader.path} is not UTF-8. Rename it.")
    folder = paths.common_folder(pa.array(files))

    labels = listed.labels
    only_paths = set(reader.columns) <= {reader.key, "id", "split"}
    if reading.labels_in_paths or (reading.needs_labels and only_paths):
        labels = _labels_in_paths(str(reader.path), files, folder, reading, notes)
        if not any(labels):
            raise NslabelsError(f"Found no labels in {reader.path}, nor classes in its paths. Add a column `label`.")
        if not reading.labels_in_paths:
            notes.append(f"{reader.path.name} has no column of labels, so the classes are taken from its paths.")
    elif reading.needs_labels and not listed.label_column:
        raise listed.no_labels()

    split_of = _split_of_each(files, listed.splits, reading.split)
    has_labels: dict[str | None, bool] = {}
    for file, row in first.items():
        has_labels[split_of[file]] = has_labels.get(split_of[file], False) or labels[row] is not None
    plan = splits.plan_splits(reader.path, has_labels, reading, notes)
    require(
        not reading.needs_labels or any(has_labels[name] for name in plan),
        f"No row of {reader.path} has a label. Leave out --as to add its images to the pool.",
    )
    _check_missing(listed, {row for row in missing if split_of[files[row]] in plan}, len(files), reading)
    details = listed.details()

    def entries(rows: list[int]) -> Iterator[Entry]:
        for row in rows:
            problem = f"there is no such file ({reader.place(listed.lines[row])})" if row in missing else None
            yield Entry(files[row][len(folder) :], labels[row], None, details[row], problem)

    sources: list[Source] = []
    for role, names in splits.grouped_by_role(plan):
        rows = [row for file, row in first.items() if split_of[file] in names]
        sources.append(
            Source(
                location=paths.unslashed(folder),
                loose=True,
                entries=entries(rows),
                total=len(rows),
                states_labels=any(labels),
                metadata=listed.metadata.schema,
                notes=[] if sources else notes,
                classes=frozenset(filter(None, labels)),
                split=role,
            )
        )
    return sources


def _split_of_each(files: list[str], names: list[str | None], asked: str | None) -> dict[str, str | None]:
    """Return each file's split. Of several, a held-out one wins, and then the one that is `asked` for."""
    wanted = splits.matching(asked, set(names)) if asked else []
    split_of: dict[str, str | None] = {}
    for file, name in zip(files, names, strict=True):
        if file in split_of:
            strongest = splits.most_held_out([split_of[file], name])
            if splits.role_of(strongest or "") in ("val", "test") or name not in wanted:
                name = strongest
        split_of[file] = name
    return split_of


def _class_files(table: Any) -> Iterator[InputFile]:
    """Yield the files beside a list that may name its classes."""
    if isinstance(table, Path):
        for path in sorted(table.parent.iterdir()):
            if path != table and is_class_file(path.name) and path.suffix in table_reader.SUFFIXES and path.is_file():
                yield InputFile(path)


def _find_files(listed: ImageList, reading: ReadOptions, store: Path, notes: list[str]) -> tuple[list[str], set[int]]:
    """Return each row's file as the disk spells it, and the rows whose files are missing."""
    written = pa.chunked_array([list(map(locate.plain_path, listed.written))], pa.string())
    files = paths.absolute(written, paths.base_on_disk(written, listed.reader.path, reading.root)).to_pylist()
    found = paths.all_on_disk(files)
    lookup = locate.DiskLookup()
    try:
        for row, file in enumerate(files):
            if found[row] is None and not fs.is_remote(file):
                twins = lookup.find(file)
                if len(twins) > 1:
                    raise locate.AmbiguousPath(row, twins)
                found[row] = twins[0] if twins else None
        if not any(found) and not fs.is_remote(reading.root or files[0]):
            found = _search(listed, reading, store, notes)
    except locate.AmbiguousPath as error:
        raise listed.ambiguous(error, "Name the images' folder with --root, or give whole paths in the list.") from None

    missing = {row for row, file in enumerate(found) if file is None}
    if len(missing) == len(files):
        _check_missing(listed, missing, len(files), reading)
    # A missing file is recorded beside those that were found, wherever they turned out to be.
    folder = os.path.dirname(next(filter(None, found)))
    moved = not any(file == spelt for file, spelt in zip(files, found, strict=True))
    unfound = [os.path.join(folder, os.path.basename(file)) if moved else file for file in files]
    return [spelt or file for spelt, file in zip(found, unfound, strict=True)], missing


def _search(listed: ImageList, reading: ReadOptions, store: Path, notes: list[str]) -> list[str | None]:
    """Look for a list's files anywhere below `--root`, or below its own folder."""
    top = Path(fs.resolve(reading.root or listed.reader.path.parent))
    if not reading.root and top.name.lower() in _LIST_FOLDERS:
        top = top.parent
    try:
        index = locate.FileIndex(filter(layout.is_image, islice(walk(top, store), _MAX_SEARCHED)))
    except NslabelsError:  # a folder that can't be listed
        return [None] * len(listed.written)
    found = index.match(listed.written, "", listed.roles(""), listed.labels, trusted=reading.root is not None)
    if example := next(((row, file) for row, file in enumerate(found) if file), None):
        row, file = example
        notes.append(f"The list's files were found below {top}: {listed.written[row]} is {escaped(file)}.")
    return [file and str(top / file) for file in found]


def _check_missing(listed: ImageList, missing: set[int], rows: int, reading: ReadOptions) -> None:
    if not missing or (reading.skip_missing and len(missing) < rows):
        return
    if len(missing) < rows:
        hint = "Paths are read from the list's own folder; name another with --root, or pass --skip-missing."
    elif reading.root:
        hint = f"No image below {reading.root} has such a name, with or without its extension. Check --root."
    elif locate.is_absolute(listed.written[0]):
        hint = "These paths are absolute, and not on this machine. Name the folder that has the files with --root."
    else:
        hint = "Paths are read from the list's own folder; name another with --root."
    if not listed.reader.has_header and 0 in missing:
        hint += " If the first line is a header, name the column of paths with --image-column."
    raise listed.error(missing, lambda row: f"no file {listed.written[row]}", hint)


def _labels_in_paths(
    where: str, files: list[str], top: str, reading: ReadOptions, notes: list[str]
) -> list[str | None]:
    if reading.root and top.startswith(root := os.path.join(fs.resolve(reading.root), "")):
        top = root
    elif class_name(os.path.basename(paths.unslashed(top))) in reading.known_classes:  # all are of one class
        top = os.path.join(os.path.dirname(paths.unslashed(top)), "")
    names = [file[len(top) :] for file in files]
    folders = layout.find_splits(Counter(map(layout.folder_of, names)), reading)
    labels = PathLabels(where, folders, lambda: names, reading, notes, strict=True)
    labels.try_file_names()
    return list(map(labels.of, names))
