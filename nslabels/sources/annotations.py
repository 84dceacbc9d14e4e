"""The labels that a folder or an archive carries: lists of its images, or a file of annotations for each."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from nslabels.errors import NslabelsError, counted, first_line, listing, require
from nslabels.io.labels import LABEL_COLUMNS, LabelError, resolve_labels
from nslabels.io.paths import is_image_path
from nslabels.io.table_reader import TableReader
from nslabels.io.text import InputFile
from nslabels.limits import check_classes
from nslabels.options.images import LABEL_PLACES, Split
from nslabels.sources import layout, locate, sidecars, splits
from nslabels.sources.entries import ReadOptions
from nslabels.sources.image_list import ImageList, fitting_class_table, is_class_file, open_list, read_list
from nslabels.sources.metadata import ColumnTypes
from nslabels.sources.tree import Tree

_MAX_LISTS = 60
_SAMPLE = 100  # rows or files, to tell whether they are about the images
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")  # as in Hugging Face's image folders
_NOT_LISTS = re.compile(r"readme|licen[cs]e|requirements", re.IGNORECASE)
_PREDICTIONS = re.compile(r"submission|predict|(?<![a-z])preds?(?![a-z])|results?(?![a-z])|output", re.IGNORECASE)
_CONFIDENCE_COLUMNS = {"conf", "confidence", "probs", "probability", "probabilities"}
_SURELY_LISTS = re.compile(
    r"(metadata|_classes|labels|annotations|train(_?labels)?)\.(csv|tsv|jsonl|xlsx)", re.IGNORECASE
)


@dataclass
class Annotations:
    """What a source's lists or annotation files say of its images, by the images' paths."""

    origins: list[str] = field(default_factory=list)  # of the labels
    labels: dict[str, str | None] = field(default_factory=dict)
    splits: dict[str, str | None] = field(default_factory=dict)
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_series: dict[str, set[str]] = field(default_factory=dict)  # the images of lists whose names differ by a number
    types: ColumnTypes = field(default_factory=ColumnTypes)
    from_sidecars: bool = False
    is_own: bool = False  # the labels' file is named as a dataset's own would be, and a model's guesses would not
    overrides_folders: bool = False  # its labels count even where class folders say otherwise
    problem: NslabelsError | None = None  # to raise if there are no class folders to go by instead


class _SeveralFolds(NslabelsError):
    """A dataset's lists divide its images in more than one way."""


def list_roles(tree: Tree) -> set[Split]:
    """Return the splits that a tree's lists are named after."""
    return set(filter(None, (splits.role_of(posixpath.basename(name)) for name in tree.tables)))


def has_metadata_list(tree: Tree) -> bool:
    return any(map(_METADATA.fullmatch, tree.tables))


def read_annotations(
    tree: Tree, images: Callable[[], list[str]], reading: ReadOptions, notes: list[str], *, strict: bool
) -> Annotations:
    """Return what a tree's lists say of its `images`. Unless `strict`, only a `metadata` list is looked for."""
    found = Annotations()
    named = None if reading.labels_from in (None, *LABEL_PLACES) else _named_list(tree, reading.labels_from)
    if named:
        candidates = named
    elif strict:
        candidates = [name for name in tree.tables if not _NOT_LISTS.search(posixpath.basename(name))][:_MAX_LISTS]
    else:
        candidates = list(filter(_METADATA.fullmatch, tree.tables))
    readers = {}
    for name in candidates:
        try:
            reader = open_list(tree.file(name), reading)
            reader.sample(_SAMPLE)
            readers[name] = reader
        except (NslabelsError, OSError) as error:
            if named:
                raise
            if _SURELY_LISTS.fullmatch(posixpath.basename(name)) and reading.reads_label_columns:
                found.problem = NslabelsError(f"{error}{_other_ways(name)}")
                if strict and _METADATA.fullmatch(name):
                    raise found.problem from None
                notes.append(f"{name} is not used. {first_line(error)}")
    index = locate.FileIndex(images() if readers else ())
    for name, reader in readers.items():
        if not named and not _is_about(reader, name, index):
            if _METADATA.fullmatch(name):
                notes.append(f"{name} is not used, since it names none of the images.")
        elif not named and _holds_predictions(reader, name):
            notes.append(f"{name} looks like a model's predictions, so it is not used unless --labels-from names it.")
        else:
            try:
                _add_list(found, tree, name, reader, index, reading, notes, strict or bool(named))
            except _SeveralFolds:
                raise
            except NslabelsError as error:
                if strict or named:
                    raise NslabelsError(f"{error}{'' if named else _other_ways(name)}") from None
                notes.append(f"{name} is not used. {first_line(error)}")
    if strict and not found.origins and not tree.stated_labels and reading.reads_label_columns:
        _add_sidecars(found, tree, images, reading, notes)
    found.overrides_folders |= bool(named or reading.label_column)
    if reading.label_column and not found.problem:
        found.problem = NslabelsError(f"No list or annotation in {tree.title} has labels in {reading.label_column}.")
    return found


def _other_ways(name: str) -> str:
    return f"\nTo go by folders or by another list instead of {name}, give --labels-from folders or --labels-from FILE."


def _named_list(tree: Tree, asked: str | None) -> list[str]:
    ending = "/" + posixpath.normpath(str(asked)).lstrip("/")
    whole = os.path.realpath(str(asked))
    found = [name for name in tree.tables if f"/{name}".endswith(ending) or f"{tree.location}/{name}" == whole]
    found = found or [name for name in tree.tables if fnmatchcase(f"/{name}", f"*{ending}")]
    require(
        found,
        f"--labels-from takes folders, filenames or a list in {tree.title}, which has "
        + (f"these: {listing(tree.tables)}." if tree.tables else "none."),
    )
    return found


def _holds_predictions(reader: TableReader, name: str) -> bool:
    base = posixpath.basename(name)
    has_confidence = not _CONFIDENCE_COLUMNS.isdisjoint(reader.columns)
    return bool(_PREDICTIONS.search(base)) or (has_confidence and not _SURELY_LISTS.fullmatch(base))


def _is_about(reader: TableReader, name: str, index: locate.FileIndex) -> bool:
    """Tell whether a table lists these images. A table of classes has ids that may happen to be files' names."""
    sample = reader.sample(_SAMPLE)
    hits = sum(map(index.has_name, sample))
    if any(map(is_image_path, sample)):
        return hits > 0
    names_classes = is_class_file(name) and (not reader.has_header or "name" in "".join(reader.columns[1:]))
    return 2 * hits > len(sample) and not names_classes


def _class_files(tree: Tree, beside: str) -> Iterator[InputFile]:
    """Yield the files that may name the classes of the list or annotation `beside`: in its folder or above."""
    for name in tree.tables:
        if name != beside and is_class_file(name) and beside.startswith(layout.folder_of(name)):
            yield tree.file(name)


def _add_list(
    found: Annotations,
    tree: Tree,
    name: str,
    reader: TableReader,
    index: locate.FileIndex,
    reading: ReadOptions,
    notes: list[str],
    labelled: bool,
) -> None:
    if reading.label_column and reading.label_column.lower() not in map(str.lower, reader.titles.values()):
        found.problem = NslabelsError(f"{name} has no column {reading.label_column}: {listing(reader.columns)}.")
        reading = replace(reading, label_column=None, labels_from="folders")
    listed = read_list(reader, reading, _class_files(tree, name), notes, labelled=labelled)
    own_split = reader.path.stem if splits.role_of(reader.path.stem) else None
    row_splits = _cub_splits(tree, name, listed) or [split or own_split for split in listed.splits]
    is_metadata = bool(_METADATA.fullmatch(name))
    if not listed.label_column:
        if listed.metadata.num_columns and reader.has_header and not found.problem:
            found.problem = listed.no_labels()
        if not (is_metadata or any(row_splits)):
            return
    folder = layout.folder_of(name)
    try:
        files = index.match(listed.written, folder, listed.roles(folder), listed.labels, trusted=True)
    except locate.AmbiguousPath as error:
        raise listed.ambiguous(error, "Add the list itself, and name the images' folder with --root.") from None
    if missing := [row for row, file in enumerate(files) if file is None]:
        notes.append(f"{name} names {counted(len(missing), 'missing file')}, such as {listed.written[missing[0]]}.")

    first = listed.first_rows(files)
    for file, row in first.items():
        earlier = found.labels.get(file)
        require(
            earlier is None or listed.labels[row] in (None, earlier),
            f"{file} is labelled {listed.labels[row]} in {name} and {earlier} in {listing(found.origins)}.",
        )
    details = listed.details()
    for file, row in first.items():
        if listed.label_column:
            found.labels[file] = listed.labels[row] or found.labels.get(file)
        found.metadata[file] = found.metadata.get(file, {}) | details[row]
    _add_splits(found, name, files, row_splits)
    if any(row_splits) and not any(listed.labels):
        notes.append(f"{name} says which split its images are in.")
    for column in listed.metadata.schema:
        found.types.add(column.name, column.type)
    if any(listed.labels):
        found.origins.append(name)
        found.is_own |= bool(own_split or _SURELY_LISTS.fullmatch(reader.path.name))
        found.overrides_folders |= is_metadata and listed.label_column in LABEL_COLUMNS
    elif is_metadata and labelled and reading.reads_label_columns:
        notes.append(f"{name} has no column of labels. If one of its columns is, name it with --label-column.")


def _add_splits(found: Annotations, name: str, files: list[str | None], row_splits: list[str | None]) -> None:
    given = [(file, split) for file, split in zip(files, row_splits, strict=True) if file and split]
    roles = [{splits.role_of(split), splits.role_of(found.splits.get(file) or split)} for file, split in given]
    series = found.by_series.setdefault(re.sub(r"\d+", "0", name), set())
    # A train list may include val's images. But the parts of one split share none, and train and test share few.
    in_series = sum(file in series for file, _ in given)
    in_train_and_test = sum(pair == {"labeled", "test"} for pair in roles)
    if in_series > len(given) / 10 or in_train_and_test > max(len(given) / 2, 2):
        raise _SeveralFolds(
            f"{name} divides the images differently from the lists before it, as another fold would. Name the lists "
            "of one fold with a pattern, such as --labels-from '*1.txt', or add each list that you want on its own."
        )
    series.update(file for file, _ in given)
    for file, split in given:
        found.splits[file] = splits.most_held_out([found.splits.get(file), split])


def _cub_splits(tree: Tree, name: str, listed: ImageList) -> list[str | None] | None:
    """Return the splits of a list in the form of Caltech's birds, which keeps them by id in another file."""
    beside = posixpath.join(layout.folder_of(name), "train_test_split.txt")
    if (
        posixpath.basename(name) != "images.txt"
        or beside not in tree.tables
        or "id" not in listed.metadata.column_names
    ):
        return None
    flags = dict(re.findall(r"(?m)^(\S+)\s+([01])\s*$", tree.file(beside).read_text()))
    names = {"1": "train", "0": "test"}
    return [names.get(flags.get(str(image), "")) for image in listed.metadata["id"].to_pylist()]


def _add_sidecars(
    found: Annotations, tree: Tree, images: Callable[[], list[str]], reading: ReadOptions, notes: list[str]
) -> None:
    """Take labels from files that are named after their images."""
    suffixes = [suffix for suffix in sidecars.SUFFIXES if tree.ignored[suffix] >= tree.folders.total() / 10]
    if not suffixes:
        return
    by_stem = defaultdict(list)
    for name in tree.names():
        if layout.kind_of(name) in suffixes:
            stem = os.path.splitext(posixpath.basename(name))[0]
            by_stem[os.path.splitext(stem)[0] if is_image_path(stem) else stem].append(name)
    written: dict[str, str] = {}
    details: dict[str, dict[str, Any]] = {}
    origin = None
    for image in images():
        files = _nearest(image, by_stem.get(os.path.splitext(posixpath.basename(image))[0], []))
        if not files:
            continue
        try:
            fields: dict[str, Any] = {}
            for name in sorted(files, key=lambda name: not name.endswith(".txt")):  # names win over YOLO's numbers
                with tree.file(name).open_binary() as file:
                    fields |= sidecars.read_fields(layout.kind_of(name)[1:], file.read())
            label, details[image] = sidecars.label_and_metadata(fields, reading.label_column)
        except (OSError, ValueError) as error:
            found.problem = NslabelsError(f"Can't read the annotations of {image}: {first_line(error)}.")
            return
        if label is not None:
            written[image] = label
            origin = origin or files[0]
        elif not written:
            if "txt" in details[image] and not found.problem:
                found.problem = NslabelsError(
                    f"The images have no class folders, but each has a file such as {files[0]}. If that holds its "
                    "class, give --label-column txt."
                )
            if len(details) >= _SAMPLE:
                return
    if origin is None:
        return
    found.origins.append(f"the file for each image, such as {origin}")
    try:
        names = name_labels(tree, set(written.values()), origin, reading, notes)
    except LabelError as error:
        image = next(image for image, label in written.items() if label == error.value)
        found.problem = NslabelsError(
            f"In the annotations of {image}, {error.problem}. Multi-label data can't be used. If the paths give each "
            "image's main class, use --labels-from filenames or --labels-from folders."
        )
        return
    found.labels = {image: names[label] for image, label in written.items()}
    found.from_sidecars = True
    found.metadata |= {image: found.metadata.get(image, {}) | values for image, values in details.items()}
    for values in details.values():
        found.types.update(values)


def _nearest(image: str, files: list[str]) -> list[str]:
    """Return those annotation files of an image's name that are for it, and not for a namesake in another folder."""
    if beside := [name for name in files if layout.folder_of(name) == layout.folder_of(image)]:
        return beside
    folders = set(image.split("/")[:-1])
    # An annotation's path differs from its image's only in a name for its kind, such as `labels`.
    return [name for name in files if _differs_by_kind(set(name.split("/")[:-1]) - folders)]


def _differs_by_kind(names: set[str]) -> bool:
    return all(layout.is_masks(name) or name.lower() in ("xml", "xmls", "json", "ann") for name in names)


def name_labels(
    tree: Tree, written: set[str], beside: str, reading: ReadOptions, notes: list[str]
) -> dict[str, str | None]:
    """Return the class of each label that annotation files give. Raises `LabelError`."""
    check_classes(len(written), tree.title)
    names = resolve_labels(sorted(written), classes=reading.classes, known=reading.known_classes)
    numbers = set(filter(None, names.values()))
    if not reading.classes and numbers and all(map(str.isdecimal, numbers)) and not numbers & reading.known_classes:
        table = fitting_class_table(numbers, _class_files(tree, beside), reading, notes)
        return resolve_labels(sorted(written), classes=table, known=reading.known_classes)
    return names
