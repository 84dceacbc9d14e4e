"""Hugging Face datasets: on the hub, saved to disk, or as Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.sources.entries import Entry, Source, class_name

_USUAL_LABEL_NAMES = ("label", "labels", "class", "category")


def read_dataset(
    source: str | Path,
    *,
    split: str | None,
    config: str | None,
    image_column: str | None,
    label_column: str | None,
    needs_labels: bool,
) -> Source:
    """`source` is a hub name, or the path of a saved dataset, a Parquet file or a folder of Parquet files."""
    with _quietly_loading(source):
        dataset, location = _load(source, split, config)
    require(len(dataset), f"{source} has no rows.")
    features = dataset.features
    image = _choose(features, image_column, [n for n in features if _holds_images(features[n])], "--image-column")
    if image is None or not _holds_images(features[image]):
        raise NslabelsError(f"Found no column of images in {source}. Its columns: {listing(features)}.")
    candidates = [name for name in features if isinstance(features[name], datasets.ClassLabel)]
    candidates = candidates or [name for name in features if name.lower() in _USUAL_LABEL_NAMES]
    label = _choose(features, label_column, candidates, "--label-column")
    schema = dataset.data.schema
    if label is not None:
        kind = _metadata_type(schema.field(label).type)
        require(
            kind in (pa.string(), pa.int64(), pa.bool_()),
            f"Column {label} does not hold one class for each row.",
        )
    if needs_labels:
        require(label, f"Found no labels in {source}. Name their column with --label-column: {listing(features)}.")
        require(
            any(_class(features[label], value) for value in dataset.data.column(label).unique().to_pylist()),
            f"Every label in {source} is -1 or empty. Leave out --as to add its images to the pool.",
        )

    kinds = {
        name: pa.string()
        if isinstance(features[name], datasets.ClassLabel)
        else _metadata_type(schema.field(name).type)
        for name in features
        if name not in (image, label)
    }
    metadata = pa.schema({name: kind for name, kind in kinds.items() if kind is not None})
    folder = source.parent if isinstance(source, Path) and source.is_file() else Path(source)
    entries = _entries(dataset, image, label, metadata.names, folder)
    return Source(location=location, loose=False, entries=entries, total=len(dataset), metadata=metadata)


def _load(source: str | Path, split: str | None, config: str | None) -> tuple[Any, str]:
    if isinstance(source, str):
        location = "/".join(filter(None, ["hf://datasets", source, config, split]))
        return datasets.load_dataset(source, config, split=split), location
    if (source / "dataset_dict.json").exists():
        splits = datasets.load_from_disk(str(source))
        split = split or (next(iter(splits)) if len(splits) == 1 else None)
        require(split in splits, f"Choose one split of {source} with --split: {listing(splits)}.")
        return splits[split], str(source / str(split))
    if (source / "state.json").exists():
        require(
            split is None,
            f"{source} is a single split: leave out --split. (--as says what the images are for.)",
        )
        return datasets.load_from_disk(str(source)), str(source)
    if source.is_file():
        require(
            split is None,
            f"{source} is a single split: leave out --split. (--as says what the images are for.)",
        )
        return datasets.Dataset.from_parquet(str(source)), str(source)
    # The library tells a folder's splits by the names of its files, as on the hub.
    names = datasets.get_dataset_split_names(str(source), config)
    split = split or (names[0] if len(names) == 1 else None)
    require(split in names, f"Choose one split of {source} with --split: {listing(names)}.")
    return datasets.load_dataset(str(source), config, split=split), "/".join(filter(None, [str(source), config, split]))


@contextmanager
def _quietly_loading(source: str | Path) -> Iterator[None]:
    """Downloads keep the library's progress bars; local reads need none."""
    silence = isinstance(source, Path) and datasets.is_progress_bar_enabled()
    if silence:
        datasets.disable_progress_bars()
    try:
        yield
    except NslabelsError:
        raise
    except Exception as error:  # the library raises many kinds
        what = "There is no such path, and no such dataset could be loaded" if isinstance(source, str) else "Can't load"
        raise NslabelsError(f"{what}: {source}. {first_line(error.__cause__ or error)}") from error
    finally:
        if silence:
            datasets.enable_progress_bars()


def _choose(features: Any, asked: str | None, candidates: list[str], option: str) -> str | None:
    if asked is not None:
        require(
            asked in features,
            f"The dataset has no column {asked}. Give {option} one of: {listing(features)}.",
        )
        return asked
    require(
        len(candidates) < 2,
        f"More than one column could be meant: {listing(candidates)}. Choose with {option}.",
    )
    return candidates[0] if candidates else None


def _holds_images(feature: Any) -> bool:
    if isinstance(feature, dict):  # an Image column in Parquet that was written without the library's metadata
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or getattr(feature, "dtype", None) in (
        "binary",
        "large_binary",
    )


def _metadata_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that a column is kept in, if it is a single value. DuckDB can't filter on narrower ones."""
    types = pa.types
    if types.is_integer(kind):
        return pa.string() if kind == pa.uint64() else pa.int64()
    if types.is_floating(kind) or types.is_decimal(kind):
        return pa.float64()
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_timestamp(kind):
        return pa.timestamp("us")
    return kind if types.is_boolean(kind) or types.is_date32(kind) else None


def _class(feature: Any, value: Any) -> str | None:
    if value is None or value == "" or value == -1:
        return None
    return class_name(feature.int2str(value) if isinstance(feature, datasets.ClassLabel) else str(value))


def _entries(dataset: Any, image: str, label: str | None, extra: list[str], folder: Path) -> Iterator[Entry]:
    features = dataset.features
    named = {name for name in extra if isinstance(features[name], datasets.ClassLabel)}
    # Arrow batches give the bytes as they are stored; the library would decode them, and stop at a bad one.
    batches = dataset.with_format("arrow").iter(256)
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        entry = Entry(str(number), None, b"")
        try:
            entry.label = _class(features[label], row[label]) if label else None
            entry.metadata = {name: _class(features[name], row[name]) if name in named else row[name] for name in extra}
            entry.data = _bytes(row[image], folder)
        except (OSError, ValueError) as error:
            entry.problem = f"can't be read: {first_line(error)}"
        yield entry


def _bytes(cell: bytes | dict[str, Any] | None, folder: Path) -> bytes:
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is None and cell.get("path"):
        # Hub datasets can point into an archive, which the library's own `open` understands.
        path = cell["path"] if "::" in cell["path"] else str(folder / cell["path"])
        with datasets.utils.file_utils.xopen(path, "rb") as file:
            return bytes(file.read())
    return cell["bytes"] or b""
