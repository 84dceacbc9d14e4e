"""Telling what kind of source a user has named. Opening one writes nothing."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from nslabels import fs
from nslabels.errors import NslabelsError, first_line, require
from nslabels.io import table_reader
from nslabels.io.paths import escaped, is_image_path
from nslabels.io.text import InputFile
from nslabels.sources import layout
from nslabels.sources.archives import ArchiveTree
from nslabels.sources.dataset import read_tree
from nslabels.sources.entries import ReadOptions, Source
from nslabels.sources.folders import FolderTree, RemoteTree
from nslabels.sources.lists import read_list_source


def open_source(source: Any, reading: ReadOptions, store: Path) -> Source:
    """Return all of a source's images together. `store` is a folder to pass over, should it be inside the source."""
    (only,) = open_sources(source, replace(reading, by_split=False), store)
    return only


def open_sources(source: Any, reading: ReadOptions, store: Path) -> list[Source]:
    """Return a source's images: together or, for a dataset's root, split by split with the held-out ones first."""
    if not isinstance(source, str | os.PathLike):
        return _open_object(source, reading, store)
    name = os.fspath(source)
    require(name, "The source is empty. Name a folder, a list, an archive or a dataset.")
    if "://" in name:
        return read_tree(RemoteTree(fs.resolve(name)), reading)
    path = Path(os.path.realpath(os.path.expanduser(name)))
    shown = escaped(str(path))
    if not os.path.exists(path):
        hint = "Check the path; for a hub dataset, add --split."
        require(reading.split, f"There is no file or folder {escaped(name)}. {hint}")
        return _open_dataset(name, reading)
    require(shown == str(path), f"The path {shown} is not valid UTF-8, so the store can't record it. Rename it.")
    return _open_folder(path, reading, store) if path.is_dir() else _open_file(path, reading, store)


def _open_file(path: Path, reading: ReadOptions, store: Path) -> list[Source]:
    require(path.is_file(), f"{path} is not a plain file or a folder.")
    if layout.is_archive(path.name):
        return read_tree(ArchiveTree(path.parent, [path.name], [], reading), reading)
    if path.suffix.lower() in table_reader.PARQUET:
        schema = table_reader.open_parquet(InputFile(path)).schema_arrow
        if _holds_bytes(schema):
            return _open_dataset(path, reading)
    if not layout.is_image(path.name):
        return read_list_source(path, reading, store)
    reading.refuse("a single file", "split", "image_column", "label_column", "classes", "root")
    require(not reading.needs_labels, "A single file has no class. Add the folder that holds the class folders.")
    return [Source(location=str(path.parent), loose=True, entries=[layout.entry(path.name)], total=1)]


def _open_folder(path: Path, reading: ReadOptions, store: Path) -> list[Source]:
    if (path / "dataset_dict.json").exists() or all((path / n).exists() for n in ("state.json", "dataset_info.json")):
        return _open_dataset(path, reading)
    tree = FolderTree(path, store)
    if not tree.folders:  # a folder with any image in it is a folder of images
        names = list(tree.names())
        if archives := list(filter(layout.is_archive, names)):
            others = [name for name in names if not layout.is_archive(name)]
            return read_tree(ArchiveTree(path, archives, others, reading), reading)
        if any(tree.ignored[suffix] for suffix in table_reader.PARQUET):
            return _open_dataset(path, reading)
    return read_tree(tree, reading)


def _open_object(source: Any, reading: ReadOptions, store: Path) -> list[Source]:
    datasets = sys.modules.get("datasets")  # if it has not been imported, this is none of its objects
    if datasets:
        kinds = (datasets.Dataset, datasets.IterableDataset)
        parts = list(source.values()) if isinstance(source, dict) else [source]
        if parts and all(isinstance(part, kinds) for part in parts):
            return _open_dataset(source, reading)
    try:
        table = table_reader.to_arrow(_as_table(source))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise NslabelsError(
            f"Can't add this {type(source).__name__}: {first_line(error)}. Give a path, a list of paths, a table with "
            "a column of paths, or a Hugging Face dataset."
        ) from None
    return _open_dataset(table, reading) if _holds_bytes(table.schema) else read_list_source(table, reading, store)


def _as_table(source: Any) -> Any:
    """Return paths, (path, label) pairs, rows as dicts, or labels by path as columns. A table is returned as it is."""
    if hasattr(source, "to_frame") and hasattr(source, "items") and is_image_path(str(next(iter(source.index), ""))):
        source = {path: None if label != label else label for path, label in source.items()}  # a pandas Series
    if isinstance(source, Mapping):
        by_path = all(is_image_path(str(key)) for key in source)
        return {"path": list(source), "label": list(source.values())} if by_path else dict(source)
    if hasattr(source, "columns") or hasattr(source, "schema") or not isinstance(source, Iterable):
        return source
    items = source.to_pylist() if hasattr(source, "to_pylist") else list(source)
    require(items, "The list of images is empty.")
    if all(isinstance(item, Mapping) for item in items):
        titles = dict.fromkeys(title for item in items for title in item)
        return {title: [item.get(title) for item in items] for title in titles}
    if all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        return {"path": [item[0] for item in items], "label": [item[1] for item in items]}
    return {"path": list(map(os.fspath, items))}


def _holds_bytes(schema: pa.Schema) -> bool:
    def is_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    return any(map(is_bytes, schema.types))


def _open_dataset(source: Any, reading: ReadOptions) -> list[Source]:
    from nslabels.sources.hugging_face import read_dataset  # slow to import

    return read_dataset(source, reading)
