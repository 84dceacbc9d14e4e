"""Getting images' bytes back, from where they lie or from the store, and checking that they are the same."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.io.decode import content_hash, examine
from nslabels.io.image_files import read_file
from nslabels.limits import BadImage
from nslabels.store import crops, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.records import Root

BLOBS = pa.schema({"id": pa.int64(), "data": pa.large_binary()})
Whites = Mapping[str, float]
_COLUMNS = ("id", "root", "path", "hash", "width", "height", "plain", "blobs")
_BLOCK = 4096  # ids


@dataclass(frozen=True, slots=True)
class File:
    id: int
    path: str
    data: bytes
    width: int
    height: int
    plain: bool
    whites: Whites


class Reader(Protocol):
    def read(self, ids: tables.Ids) -> list[File | Failure]: ...

    def crops(self, geometry: object) -> tables.ById | None:
        """Return the images that the store keeps at a model's size, if any."""


class PathReader:
    """This reads files that are not in the store. Their ids are their places in `paths`."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def read(self, ids: tables.Ids) -> list[File | Failure]:
        unread = {"data": None, "hash": None, "root": 0}
        return [fetch(unread | {"id": number, "path": self.paths[number]}, {0: {}}) for number in ids.tolist()]

    def crops(self, geometry: object) -> None:
        return None


class ImageReader:
    """This reads images by id, and is safe to share between threads.

    For `training`, an image that was registered unread fails if it turns out to be one that must not be learnt from.
    """

    def __init__(self, images: Images, *, training: bool = False) -> None:
        self._store = images.store
        self._training = training
        self._images = images
        self._rows = images.by_id
        self._readers = ThreadPoolExecutor(fs.READERS, "nslabels")  # which starts no thread until it is used
        self._blobs: dict[str, tables.ById] = {}
        self._blocks: dict[int, pa.Table] = {}  # the newest three
        self._block_lock = threading.Lock()
        self.whites = {root.number: root.whites for root in images.store.catalog.all(Root)}

    def read(self, ids: tables.Ids) -> list[File | Failure]:
        located = self.locate(ids)
        rows = located.to_pylist()
        remote = pc.any(pc.and_(located["data"].is_null(), pc.starts_with(located["path"], fs.S3))).as_py()
        files = list((self._readers.map if remote else map)(fetch, rows, repeat(self.whites)))
        return [self._screened(file) if not row["hash"] else file for row, file in zip(rows, files, strict=True)]

    def crops(self, geometry: object) -> tables.ById | None:
        table = tables.find(crops.uri(self._store, geometry))
        return None if table is None else tables.ById(table)

    def _screened(self, file: File | Failure) -> File | Failure:
        if self._training and isinstance(file, File) and content_hash(file.data) in self._images.barred_hashes:
            return Failure(file.path, "is a copy of a held-out, labelled, corrected or excluded image", file.id)
        return file

    def locate(self, ids: tables.Ids) -> pa.Table:
        """Return what `fetch` needs of each image, with the bytes of those that the store keeps."""
        rows = self._take(ids)
        data = pa.nulls(len(ids), pa.large_binary())
        for name in rows["blobs"].unique().drop_null().to_pylist():
            if name not in self._blobs:
                self._blobs[name] = tables.ById(tables.get(self._store.uri(name)))
            here = pc.equal(rows["blobs"], name).fill_null(False).to_numpy()
            data = pc.coalesce(data, self._blobs[name].take(np.where(here, ids, -1), ["data"])["data"])
        path = self._images.full_paths(rows)
        return rows.drop_columns(["path", "blobs"]).append_column("path", path).append_column("data", data)

    def _take(self, ids: tables.Ids) -> pa.Table:
        """Return these images' rows. A pass in id order reads a block of them at once, since each read takes 2 ms."""
        block = int(ids.min()) // _BLOCK if len(ids) else -1
        if block < 0 or ids.max() // _BLOCK != block:
            return self._rows.take(ids, _COLUMNS)
        with self._block_lock:
            if block not in self._blocks:
                rows = self._rows.take(np.arange(block * _BLOCK, (block + 1) * _BLOCK), _COLUMNS)
                self._blocks = dict(list(self._blocks.items())[-2:]) | {block: rows}
            rows = self._blocks[block]
        return rows.take(ids % _BLOCK)


def fetch(row: dict[str, Any], whites: Mapping[int, Whites]) -> File | Failure:
    """Read one located image. This touches no table, so it is safe in a forked process."""
    image = row["id"]
    path = row["path"]
    try:
        data = row["data"] or read_file(path)
        if row["hash"] is None:  # registered unread
            facts = examine(data)
            return File(image, path, data, facts.width, facts.height, facts.plain, whites[row["root"]])
    except BadImage as error:
        return Failure(path, str(error), image)
    if content_hash(data) != row["hash"]:
        return Failure(path, "has changed since it was added: add its folder again", image)
    return File(image, path, data, row["width"], row["height"], row["plain"], whites[row["root"]])
