"""Hugging Face datasets: on the hub, saved to disk, as Parquet or in memory; whole or streamed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io.decode import content_hash
from nslabels.io.labels import LABEL_COLUMNS, LabelError, label_text, resolve_labels
from nslabels.limits import check_classes
from nslabels.options.images import Split
from nslabels.sources import splits
from nslabels.sources.entries import Entry, ReadOptions, Source
from nslabels.sources.metadata import stored_type

_BATCH = 64


def read_dataset(source: Any, reading: ReadOptions) -> list[Source]:
    """Return a dataset's sources. It is a hub name, an object, or the `Path` of a saved one or of Parquet files."""
    reading.refuse("a dataset", "root", "skip_missing", "class_level", "label_pattern")
    require(reading.labels_from in (None, "none"), "A dataset's labels are in a column: name it with --label-column.")
    title = str(source) if isinstance(source, str | Path) else "the dataset"
    notes: list[str] = []
    with _loading(title, hub=isinstance(source, str)):
        loaded, location = _load(source, reading)
        # A stream from the hub is read once, so its labels are not looked through first.
        rereadable = isinstance(source, Path)
        folder = source.parent if isinstance(source, Path) and source.is_file() else Path(title)

        def table(dataset: Any, name: str | None) -> _Table:
            place = location and "/".join(filter(None, [location, name]))
            return _Table(dataset, title, place, folder, reading, rereadable=rereadable)

        if isinstance(source, str):
            return [table(loaded, None).source(None, None, notes)]
        if not isinstance(loaded, dict):
            return table(loaded, None).sources(notes)
        if len(loaded) == 1:
            ((name, dataset),) = loaded.items()
            if reading.split != name or "split" in (dataset.column_names or []):
                return table(dataset, name).sources(notes)
        wanted = splits.matching(reading.split, loaded) if reading.split else list(loaded)
        tables = {name: table(loaded[name], name) for name in wanted}
    labelled = {name: name in tables and tables[name].has_labels for name in loaded}
    plan = splits.plan_splits(title, labelled, reading, notes)
    require(len(plan) == 1 or all(plan.values()), f"Choose one split with --split: {listing(loaded)}.")
    ordered = [(role, str(name)) for role, names in splits.grouped_by_role(plan) for name in sorted(map(str, names))]
    return [tables[name].source(role, None, [] if place else notes) for place, (role, name) in enumerate(ordered)]


class _Table:
    """One table of a dataset. `location` is what its rows' paths start with, if it has a name."""

    def __init__(
        self, dataset: Any, title: str, location: str | None, folder: Path, reading: ReadOptions, *, rereadable: bool
    ) -> None:
        self._dataset = dataset
        self._title = title
        self._location = location
        self._folder = folder
        self._reading = reading
        self._rereadable = rereadable or isinstance(dataset, datasets.Dataset)
        batches = self._read()
        first = next(batches, None)
        if first is None:
            raise NslabelsError(f"There are no rows in {title}.")
        self._started: Iterator[pa.Table] | None = chain([first], batches)
        self._features = dataset.features or datasets.Features.from_arrow_schema(first.schema)
        self._image = self._image_column()
        self._label = self._label_column() if reading.reads_label_columns else None
        kinds = {field.name: stored_type(field.type) for field in first.schema}
        self._metadata = {name: kind for name, kind in kinds.items() if kind and name not in (self._image, self._label)}
        self._classes: dict[str, str | None] = {}
        if self._label and self._rereadable:
            self._learn_labels(text for (text,) in self._distinct([self._label]))
        self.has_labels = self._label is not None and (not self._rereadable or any(self._classes.values()))

    def sources(self, notes: list[str]) -> list[Source]:
        """Return the sources of a dataset that may have all its splits in this one table."""
        reading = self._reading
        labelled: dict[str | None, bool] = {}
        if "split" in self._metadata and (reading.split or reading.needs_labels or (reading.by_split and self._label)):
            for name, *label in self._distinct(["split", *filter(None, [self._label])]):
                labelled[name] = labelled.get(name, False) or any(
                    self._classes.get(text, text) for text in label if text
                )
        plan = splits.plan_splits(self._title, labelled or {None: self.has_labels}, reading, notes)
        groups = splits.grouped_by_role(plan)
        if len(groups) == 1 and reading.split is None and labelled.keys() <= plan.keys():
            return [self.source(groups[0][0], None, notes)]
        return [self.source(role, names, [] if place else notes) for place, (role, names) in enumerate(groups)]

    def source(self, role: Split | None, only: set[str | None] | None, notes: list[str]) -> Source:
        """Return the rows as a source: all of them, or `only` those with these values in the column `split`."""
        if self._reading.needs_labels and role is None:
            columns = listing(self._features)
            require(self._label, f"Found no labels in {self._title}. Name their column with --label-column: {columns}.")
            require(
                self.has_labels,
                f"Every label in {self._title} is -1 or empty. Leave out --as to add its images to the pool.",
            )
        types = {name: pa.string() if self._class_label(name) else kind for name, kind in self._metadata.items()}
        return Source(
            location=f"{self._location or 'dataset'}#",
            loose=False,
            entries=self._entries(only),
            total=None if only else self._length(),
            whole=("",) if self._location and not only else (),
            states_labels=self._label is not None,
            metadata=pa.schema(types),
            notes=notes,
            classes=frozenset(filter(None, self._classes.values())),
            split=role,
        )

    def _read(self) -> Iterator[pa.Table]:
        # Arrow batches give the bytes as they are stored; the library would decode them, and stop at a bad one.
        yield from self._dataset.with_format("arrow").iter(_BATCH)

    def _image_column(self) -> str:
        features = self._features
        candidates = [name for name in features if _holds_images(features[name])]
        image = _choose(features, self._reading.image_column, candidates, "image")
        if image not in candidates:
            raise NslabelsError(f"Found no column of images in {self._title}. Its columns: {listing(features)}.")
        return str(image)

    def _label_column(self) -> str | None:
        named = [name for name in self._features if self._class_label(name) and name != "split"]
        usual = [name for name in self._features if name.lower() in (*LABEL_COLUMNS, "cls")]
        # A text column that merely spells out a ClassLabel's names is no rival to it.
        candidates = named if set(named) & set(usual) else named + usual
        return _choose(self._features, self._reading.label_column, candidates, "label")

    def _class_label(self, column: str) -> Any:
        feature = self._features[column]
        feature = getattr(feature, "feature", feature)  # of a list
        return feature if isinstance(feature, datasets.ClassLabel) else None

    def _value(self, column: str, value: Any) -> Any:
        """Return a cell with a `ClassLabel`'s numbers as their names."""
        feature = self._class_label(column)
        if isinstance(value, list):
            return [self._value(column, item) for item in value]
        if feature is None or value is None:
            return value
        if not -1 <= value < feature.num_classes:
            raise NslabelsError(f"Column {column} of {self._title} has the class {value}, which it does not name.")
        return None if value == -1 else feature.names[value]

    def _text(self, column: str, value: Any) -> str | None:
        is_missing = isinstance(value, int) and value == -1
        return None if is_missing else label_text(self._value(column, value))

    def _distinct(self, columns: list[str]) -> set[tuple[str | None, ...]]:
        found: set[tuple[str | None, ...]] = set()
        for batch in self._dataset.select_columns(columns).with_format("arrow").iter(10_000):
            texts = ([self._text(column, value) for value in batch[column].to_pylist()] for column in columns)
            found.update(zip(*texts, strict=True))
        return found

    def _learn_labels(self, texts: Iterable[str | None]) -> None:
        """Find the classes of labels that are new. They must not change what the earlier ones mean."""
        written = self._classes.keys() | {text for text in texts if text is not None}
        if len(written) == len(self._classes):
            return
        check_classes(len(written), self._title)
        reading = self._reading
        feature = self._class_label(str(self._label))
        # The dataset's own names are classes, whatever they look like.
        declared = feature.names if feature and not reading.classes else []
        try:
            classes = resolve_labels(sorted(written), classes=reading.classes, known=reading.known_classes)
        except LabelError as error:
            if error.value not in declared:
                raise NslabelsError(f"In {self._title}, {error}") from None
            classes = resolve_labels(sorted(written), known={*reading.known_classes, *declared})
        require(
            all(classes[text] == name for text, name in self._classes.items()),
            f"The labels of {self._title} change their form part of the way through. Use names or numbers throughout.",
        )
        self._classes = classes

    def _length(self) -> int | None:
        if isinstance(self._dataset, datasets.Dataset):
            return len(self._dataset)
        described = (self._dataset.info.splits or {}).get(self._reading.split)
        return (described.num_examples or None) if described else None

    def _rows(self) -> Iterator[dict[str, Any]]:
        batches = self._started or self._read()
        self._started = None
        with _loading(f"the rest of {self._title}", hub=False):
            for batch in batches:
                columns = {name: batch[name].cast(kind, safe=False) for name, kind in self._metadata.items()}
                columns[self._image] = batch[self._image]
                if self._label:
                    texts = [self._text(self._label, value) for value in batch[self._label].to_pylist()]
                    self._learn_labels(texts)
                    columns[self._label] = pa.array(texts, pa.string())
                yield from pa.table(columns).to_pylist()

    def _entries(self, only: set[str | None] | None) -> Iterator[Entry]:
        for number, row in enumerate(self._rows()):
            if only is not None and self._text("split", row["split"]) not in only:
                continue
            label = self._classes.get(row[self._label]) if self._label else None
            entry = Entry(str(number), label, b"", {name: self._value(name, row[name]) for name in self._metadata})
            try:
                entry.data = self._bytes(row[self._image], number)
            except (FileNotFoundError, IsADirectoryError) as error:
                entry.problem = f"can't be read: {first_line(error)}"
            if self._location is None:  # a dataset in memory has no name, so its content stands in for one
                entry.path = f"{number}-{content_hash(entry.data or b'')[:8]}"
            yield entry

    def _bytes(self, cell: bytes | dict[str, Any] | None, number: int) -> bytes:
        if not isinstance(cell, dict):
            return cell or b""
        if cell["bytes"] is not None or not (path := cell.get("path")):
            return cell["bytes"] or b""
        beside = self._folder / path
        try:
            # Hub datasets can point into an archive, which the library's own `open` understands.
            with datasets.utils.file_utils.xopen(str(beside) if beside.exists() else path, "rb") as file:
                return bytes(file.read())
        except Exception as error:  # the library raises many kinds
            if _is_missing(error, remote="://" in path):
                raise
            # A network or a disk that fails says nothing about the image, so the job stops here.
            raise NslabelsError(
                f"Can't read row {number} of {self._title}: {first_line(error.__cause__ or error)} "
                "Run the same command again to carry on."
            ) from None


def _is_missing(error: Exception, *, remote: bool) -> bool:
    """Tell whether a file is surely not there. fsspec also says "not found" when a server can't be reached."""
    if not isinstance(error, FileNotFoundError | IsADirectoryError):
        return False
    cause = error.__cause__
    if not remote or cause is None:
        return True
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    return status in (404, 410) or isinstance(cause, FileNotFoundError)


def _load(source: Any, reading: ReadOptions) -> tuple[Any, str | None]:
    """Return a dataset or a dict of its splits, and the name that its rows' paths start with."""
    config = reading.config
    if isinstance(source, str):
        location = "/".join(filter(None, ["hf://datasets", source, config, reading.split]))
        return datasets.load_dataset(source, config, split=reading.split, streaming=reading.streaming), location
    if isinstance(source, pa.Table):
        return datasets.Dataset(source), None
    if not isinstance(source, Path):
        return source, None
    if source.is_file():
        return datasets.load_dataset("parquet", data_files=str(source), streaming=True)["train"], str(source)
    if any((source / marker).exists() for marker in ("dataset_dict.json", "state.json")):
        return datasets.load_from_disk(str(source)), str(source)
    # The library tells a folder's splits by the names of its files, as on the hub.
    return datasets.load_dataset(str(source), config, streaming=True), "/".join(filter(None, [str(source), config]))


@contextmanager
def _loading(title: str, *, hub: bool) -> Iterator[None]:
    try:
        yield
    except NslabelsError:
        raise
    except Exception as error:  # the library raises many kinds
        what = "There is no such path, and no such dataset could be loaded:" if hub else "Can't read"
        raise NslabelsError(f"{what} {title}. {first_line(error.__cause__ or error)}") from error


def _choose(features: Any, asked: str | None, candidates: list[str], role: str) -> str | None:
    option = f"--{role}-column"
    if asked is not None:
        require(asked in features, f"The dataset has no column {asked}. Give {option} one of: {listing(features)}.")
        return asked
    require(len(candidates) < 2, f"More than one column could be meant: {listing(candidates)}. Choose with {option}.")
    return candidates[0] if candidates else None


def _holds_images(feature: Any) -> bool:
    if isinstance(feature, dict):  # an Image column in Parquet that was written without the library's metadata
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or getattr(feature, "dtype", None) in ("binary", "large_binary")
