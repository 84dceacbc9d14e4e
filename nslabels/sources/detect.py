"""Telling what kind of source a user has named."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from nslabels import fs
from nslabels.errors import require
from nslabels.io import table_reader
from nslabels.io.text import InputFile
from nslabels.sources import layout
from nslabels.sources.archives import is_archive, read_archives
from nslabels.sources.entries import ReadOptions, Source
from nslabels.sources.folders import read_folder, read_remote_folder, walk
from nslabels.sources.lists import read_list


def open_source(source: Any, reading: ReadOptions, store: Path) -> Source:
    if not isinstance(source, str | os.PathLike):
        return _read_dataset(source, reading)
    name = os.fspath(source)
    require(name, "The source is empty. Name a folder, a list, an archive or a dataset.")
    if "://" in name:
        return read_remote_folder(fs.resolve(name), reading)
    path = Path(name).expanduser().resolve()
    if not path.exists():
        require(reading.split, f"There is no file or folder {name}. Check the path; for a hub dataset, add --split.")
        return _read_dataset(name, reading)

    if path.is_file():
        if is_archive(path.name):
            return read_archives(path.parent, [path.name], [], reading)
        if path.suffix.lower() in table_reader.PARQUET and _holds_bytes(path):
            return _read_dataset(path, reading)
        if not layout.is_image(path.name):
            return read_list(path, reading)
        return read_folder(path, reading, store)

    if (path / "dataset_dict.json").exists() or all((path / n).exists() for n in ("state.json", "dataset_info.json")):
        return _read_dataset(path, reading)
    # A folder with any image in it is a folder of images.
    others = []
    for file in walk(path, store):
        if layout.is_image(file):
            return read_folder(path, reading, store)
        others.append(file)
    if archives := list(filter(is_archive, others)):
        return read_archives(path, archives, [file for file in others if not is_archive(file)], reading)
    if any(layout.kind_of(file) in table_reader.PARQUET for file in others):
        return _read_dataset(path, reading)
    return read_folder(path, reading, store)


def _holds_bytes(parquet: Path) -> bool:
    def is_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    return any(map(is_bytes, table_reader.open_parquet(InputFile(parquet)).schema_arrow.types))


def _read_dataset(source: Any, reading: ReadOptions) -> Source:
    from nslabels.sources.hugging_face import read_dataset  # slow to import

    return read_dataset(source, reading)
