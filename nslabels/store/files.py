"""Getting images' bytes back, from where they lie or from the store, and checking that they are the same."""

from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa

from nslabels.pixels import content_hash
from nslabels.store import tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images, prefixes
from nslabels.store.records import Root

BLOBS = pa.schema({"id": pa.int64(), "data": pa.large_binary()})


@dataclass(frozen=True, slots=True)
class File:
    id: int
    path: str
    data: bytes
    width: int
    height: int
    plain: bool
    white: float


class Files:
    """Reads images by id. Safe to share between threads."""

    def __init__(self, images: Images) -> None:
        self._store = images.store
        self._rows = images.by_id
        self._prefixes = prefixes(images.store)
        self._whites = {root.number: root.white for root in images.store.catalog.all(Root)}
        self._blobs: dict[str, tables.ById] = {}

    def read(self, ids: tables.Ids) -> list[File | Failure]:
        rows = self._rows.take(ids, ["id", "root", "path", "hash", "width", "height", "plain", "blobs"])
        kept = self._kept(ids, rows["blobs"].to_pylist())
        results: list[File | Failure] = []
        for image, root, name, digest, width, height, plain, blobs in zip(*rows.to_pydict().values(), strict=True):
            path = self._prefixes[root] + name
            try:
                data = kept[image] if blobs else read_file(path)
            except OSError as error:
                results.append(Failure(path, f"can't be read: {error.strerror}", image))
                continue
            if content_hash(data) == digest:
                results.append(File(image, path, data, width, height, plain, self._whites[root]))
            else:
                results.append(Failure(path, "has changed since it was added: add its folder again", image))
        return results

    def _kept(self, ids: tables.Ids, names: list[str | None]) -> dict[int, bytes]:
        kept: dict[int, bytes] = {}
        for name in filter(None, set(names)):
            if name not in self._blobs:
                self._blobs[name] = tables.ById(lance.dataset(self._store.uri(name)))
            wanted = ids[np.array([other == name for other in names])]
            kept.update(zip(wanted.tolist(), self._blobs[name].take(wanted, ["data"])["data"].to_pylist(), strict=True))
        return kept


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
