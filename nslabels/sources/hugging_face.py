"""Hugging Face datasets: on the hub, saved to disk, as Parquet or in memory; whole or streamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io.cells import class_name
from nslabels.io.decode import content_hash
from nslabels.limits import check_classes
from nslabels.sources.entries import LABEL_NAMES, Entry, ReadOptions, Source
from nslabels.sources.layout import choose_split
from nslabels.sources.metadata import stored_type

_BATCH = 64


def read_dataset(source: Any, reading: ReadOptions) -> Source:
    """`source` is a hub name, a dataset, or the `Path` of a saved one, a Parquet file or a folder of those."""
    reading.allow_only("a dataset", "split", "config", "streaming", "image_column", "label_column", "classes")
    title = str(source) if isinstance(source, str | Path) else "the dataset"
    with _loading(title, hub=isinstance(source, str)):
        dataset, location, is_split = _load(source, reading)
        only = None if is_split else _row_split(dataset, reading, title)
        # Arrow batches give the bytes as they are stored; the library would decode them, and stop at a bad one.
        batches = iter(dataset.with_format("arrow").iter(_BATCH))
        first = next(batches, None)
    if first is None:
        raise NslabelsError(f"There are no rows in {title}.")
    features = dataset.features or datasets.Features.from_arrow_schema(first.schema)

    image = _choose(features, reading.image_column, [n for n in features if _holds_images(features[n])], "image")
    if image is None or not _holds_images(features[image]):
        raise NslabelsError(f"Found no column of images in {title}. Its columns: {listing(features)}.")
    named = [name for name in features if isinstance(features[name], datasets.ClassLabel)]
    usual = [name for name in features if name.lower() in (*LABEL_NAMES, "cls")]
    # A text column that merely spells out a ClassLabel's names is no rival to it.
    candidates = named if set(named) & set(usual) else named + usual
    label = _choose(features, reading.label_column, candidates, "label")
    kinds = {field.name: stored_type(field.type) for field in first.schema if field.name != image}
    require(label is None or kinds.get(label), f"Column {label} does not hold one class for each row.")
    if reading.needs_labels:
        require(label, f"Found no labels in {title}. Name their column with --label-column: {listing(features)}.")
    if label and isinstance(dataset, datasets.Dataset):
        values = set(dataset.with_format("arrow")[label][:].unique().to_pylist()) - {None, -1, ""}
        check_classes(len(values), title)
        require(
            values or not reading.needs_labels,
            f"Every label in {title} is -1 or empty. Leave out --as to add its images to the pool.",
        )

    extra = pa.schema({name: kind for name, kind in kinds.items() if kind and name != label})
    folder = source.parent if isinstance(source, Path) and source.is_file() else Path(title)
    rows = _rows(chain([first], batches), extra, [image, *filter(None, [label])], title)
    entries = (_entry(number, row, features, image, label, folder, reading) for number, row in enumerate(rows))
    if only is not None:
        entries = (entry for entry in entries if entry.problem or str((entry.metadata or {})["split"]) == only)
    if location is None:  # a dataset in memory has no name, so its content stands in for one
        entries = (replace(entry, path=f"{entry.path}-{content_hash(entry.data or b'')[:8]}") for entry in entries)
    return Source(
        location=f"{location or 'dataset'}#",
        loose=False,
        entries=entries,
        total=None if only else _length(dataset, reading.split),
        whole=("",) if location and not only else (),
        states_labels=label is not None,
        metadata=pa.schema({field.name: pa.string() if field.name in named else field.type for field in extra}),
    )


def _load(source: Any, reading: ReadOptions) -> tuple[Any, str | None, bool]:
    """The dataset, the name that its rows' paths start with, and whether it is the split that was asked for."""
    split, config, streaming = reading.split, reading.config, reading.streaming
    if isinstance(source, str):
        location = "/".join(filter(None, ["hf://datasets", source, config, split]))
        return datasets.load_dataset(source, config, split=split, streaming=streaming), location, True
    if not isinstance(source, Path):
        loaded, name = source, None
    elif source.is_file():
        loaded, name = datasets.load_dataset("parquet", data_files=str(source), streaming=True)["train"], str(source)
    elif any((source / marker).exists() for marker in ("dataset_dict.json", "state.json")):
        loaded, name = datasets.load_from_disk(str(source)), str(source)
    else:  # the library tells a folder's splits by the names of its files, as on the hub
        loaded = datasets.load_dataset(str(source), config, streaming=True)
        name = "/".join(filter(None, [str(source), config]))
    if not isinstance(loaded, dict):
        require(isinstance(loaded, datasets.Dataset | datasets.IterableDataset), f"Can't add a {type(loaded)}.")
        return loaded, name, False
    if len(loaded) == 1:
        ((only, dataset),) = loaded.items()
        return dataset, name and f"{name}/{only}", split == only and "split" not in (dataset.column_names or [])
    require(split in loaded, f"Choose one split with --split: {listing(loaded)}.")
    return loaded[split], name and f"{name}/{split}", True


def _row_split(dataset: Any, reading: ReadOptions, title: str) -> str | None:
    """The value of its column `split` to keep, for a dataset that has all its splits in one table."""
    present: set[str] = set()
    if "split" in (dataset.column_names or []) and (reading.split or reading.needs_labels):
        feature = dataset.features["split"]
        for batch in dataset.select_columns(["split"]).with_format("arrow").iter(10_000):
            values = batch["split"].unique().drop_null().to_pylist()
            present.update(feature.int2str(values) if isinstance(feature, datasets.ClassLabel) else map(str, values))
    choose_split(title, sorted(present), reading.split, reading.needs_labels)
    return reading.split


def _length(dataset: Any, split: str | None) -> int | None:
    if isinstance(dataset, datasets.Dataset):
        return len(dataset)
    described = (dataset.info.splits or {}).get(split)
    return (described.num_examples or None) if described else None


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


def _rows(batches: Iterator[pa.Table], extra: pa.Schema, others: list[str], title: str) -> Iterator[dict[str, Any]]:
    with _loading(f"the rest of {title}", hub=False):
        for batch in batches:
            columns = {field.name: batch[field.name].cast(field.type, safe=False) for field in extra}
            yield from pa.table(columns | {name: batch[name] for name in others}).to_pylist()


def _entry(
    number: int, row: dict[str, Any], features: Any, image: str, label: str | None, folder: Path, reading: ReadOptions
) -> Entry:
    entry = Entry(str(number), None, b"")
    try:
        entry.data = _bytes(row.pop(image), folder)
        for name, value in row.items():
            if isinstance(features[name], datasets.ClassLabel):
                row[name] = None if value in (None, -1) else class_name(features[name].int2str(value))
        if label:
            value = row.pop(label)
            entry.label = None if value == -1 else reading.class_of(value)
        entry.metadata = row
    except (OSError, ValueError) as error:
        entry.problem = f"can't be read: {first_line(error)}"
    return entry


def _bytes(cell: bytes | dict[str, Any] | None, folder: Path) -> bytes:
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is None and (path := cell.get("path")):
        # Hub datasets can point into an archive, which the library's own `open` understands.
        beside = folder / path
        with datasets.utils.file_utils.xopen(str(beside) if beside.exists() else path, "rb") as file:
            return bytes(file.read())
    return cell["bytes"] or b""
