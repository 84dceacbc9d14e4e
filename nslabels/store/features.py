"""Cached features: one table for each backbone, with a row for each image and a float32 column for each layer."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from lance.fragment import FragmentMetadata
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.store import Store, tables
from nslabels.store.labels import RowBuffer
from nslabels.store.records import Record, Root
from nslabels.store.tables import Ids

Matrix = NDArray[np.float32]

PREFIX = "features_"
TO_EMBED = "split IN ('labeled', 'val', 'test', 'unlabeled')"
FINAL = "final"  # the layer that a network's own classifier reads
INDEXED_FROM = 100_000  # rows: fewer are searched exactly in a fraction of a second
_BATCH_VALUES = 1 << 22  # 16 MB
_DENSE = 4  # rows are read as a range if one in this many is wanted


@dataclass(frozen=True, kw_only=True)
class Features(Record):
    """The catalogue's record of a backbone's features. These fields are stored: a new one needs a default."""

    digest: str  # of the backbone's weights and preprocessing
    backbone: str  # the model name that it was loaded from
    preprocessing: dict[str, Any]
    layers: dict[str, int]  # each one's width
    head_layers: list[str]  # those on which a linear head makes a plain timm model
    distance_layer: str  # the one that tells foreign images best
    flops: int  # of one image's forward pass
    precision: str = ""  # this and the next are set once the table has rows
    table: str = ""
    runtime: str = ""  # what made its first rows: torch, torch.compile or openvino

    @property
    def key(self) -> str:
        return self.digest

    @property
    def img_size(self) -> int:
        return int(self.preprocessing["input_size"][-1])


class FeatureTable:
    """One version of a backbone's features. They are as the network gave them: neither centred nor normalised."""

    def __init__(self, record: Features, table: tables.Table) -> None:
        self.record = record
        self.table = table
        self.key = record.key
        self.backbone = record.backbone
        self.layers = record.layers
        self.head_layers = record.head_layers

    @property
    def count(self) -> int:
        return self.table.count_rows()

    @cached_property
    def ids(self) -> Ids:
        """The images that it has, in order. They may since have been retired, or have gone."""
        return tables.ids(self.table)

    def has(self, ids: Ids) -> NDArray[np.bool_]:
        return self._by_id.positions(ids) >= 0

    def take(self, ids: Ids, layer: str) -> Matrix:
        """Return the (len(ids), width) features of these images, in the order asked."""
        order = np.argsort(ids, stable=True)
        features = np.empty((len(ids), self.layers[layer]), np.float32)
        start = 0
        for some, values in self.batches(layer, ids[order]):
            features[order[start : start + len(some)]] = values
            start += len(some)
        return features

    def batches(self, layer: str, ids: Ids | None = None) -> Iterator[tuple[Ids, Matrix]]:
        """Yield `ids`, by default all, in order and with their features, about 16 MB at a time."""
        ids = self.ids if ids is None else ids
        step = max(1, _BATCH_VALUES // self.layers[layer])
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            yield some, self._read(some, layer)

    def build_index(self) -> None:
        """Index a large table for `similar`. A commit drops the index, so this follows the last one."""
        if self.count >= INDEXED_FROM and not self.table.has_index:
            partitions = int(self.count**0.5 / 4)
            self.table.create_index(FINAL, "IVF_SQ", metric="cosine", num_partitions=partitions, replace=True)

    @cached_property
    def _by_id(self) -> tables.ById:
        return tables.ById(self.table)

    def _read(self, ids: Ids, layer: str) -> Matrix:
        positions = self._by_id.positions(ids)
        require(
            positions.min() >= 0,
            f"Image {ids[positions.argmin()]} has no features from {self.backbone}. Run `nslabels embed`.",
        )
        first = int(positions.min())
        span = int(positions.max()) - first + 1
        if span > _DENSE * len(ids):
            return tables.matrix(tables.take(self.table, positions, [layer])[layer])
        rows = tables.matrix(self.table.to_table([layer], offset=first, limit=span)[layer])
        return rows if span == len(ids) and tables.ascending(positions) else rows[positions - first]


def table_name(store: Store, key: str) -> str:
    """Return the name of a backbone's table. Deep images look different once their scale has widened, so it changes."""
    scales = [(root.number, root.whites) for root in store.catalog.all(Root) if root.whites]
    return PREFIX + xxhash.xxh3_64_hexdigest(json.dumps([key, scales]).encode())


def find(store: Store, key: str) -> FeatureTable | None:
    """Return the newest version of the features with this key, if the store has any."""
    record = store.catalog.find(Features, key)
    if record is None or record.table != table_name(store, key):
        return None
    table = tables.find(store.uri(record.table), width=max(record.layers.values()))
    return None if table is None else FeatureTable(record, table)


def tables_of(store: Store) -> list[FeatureTable]:
    """Return the features of every backbone, oldest first."""
    return [table for record in store.catalog.all(Features) if (table := find(store, record.key))]


def well_filled(found: list[FeatureTable]) -> list[FeatureTable]:
    """Return the tables with at least half the rows of the fullest. A backbone that a run only tried has very few."""
    most = max((table.count for table in found), default=0)
    return [table for table in found if 2 * table.count >= most]


def forget(store: Store, record: Features) -> None:
    """Record that a table is about to be removed. The record stays, since models name their backbone through it."""
    store.catalog.put(lambda: replace(record, precision="", table=""))


@dataclass(frozen=True)
class FeatureRows:
    """A backbone's output for n images."""

    ids: Ids
    values: Matrix  # (n, the sum of the layers' widths), the layers side by side


class FeatureWriter:
    """Appends to a backbone's table. `write` may happen in one process and `publish` in another."""

    def __init__(self, store: Store, record: Features, precision: str) -> None:
        self._store = store
        self._record = replace(record, precision=precision, table=table_name(store, record.key))
        self._uri = store.uri(self._record.table)
        self._open()
        layers = {name: pa.list_(pa.float32(), width) for name, width in record.layers.items()}
        self._schema = pa.schema({"id": pa.int64(), **layers})
        self._buffer = RowBuffer[FeatureRows]()

    @property
    def empty(self) -> bool:
        return self._table is None and not self._buffer.batches

    @property
    def due(self) -> bool:
        return self._buffer.due

    def missing(self, ids: Ids) -> Ids:
        """Return those of `ids` that the table lacked when it was opened."""
        return ids if self._present is None else ids[self._present.positions(ids) < 0]

    def add(self, rows: FeatureRows) -> None:
        self._buffer.add(rows, rows.values.nbytes)

    def write(self) -> list[tuple[FragmentMetadata, Ids]]:
        """Write what is waiting. Return each fragment with the ids in it."""
        waiting = self._buffer.take()
        if not waiting:
            return []
        ids = np.concatenate([rows.ids for rows in waiting])
        columns = [ids]
        start = 0
        for width in self._record.layers.values():
            values = np.concatenate([rows.values[:, start : start + width] for rows in waiting])
            columns.append(pa.FixedSizeListArray.from_arrays(values.ravel(), width))
            start += width
        fragments = tables.write(self._uri, pa.table(columns, schema=self._schema))
        ends = np.cumsum([fragment.physical_rows for fragment in fragments])
        return list(zip(fragments, np.split(ids, ends[:-1]), strict=True))

    def publish(self, written: list[tuple[FragmentMetadata, Ids]]) -> None:
        """Commit written fragments, but for any with an image that the table has: no image is ever in it twice."""
        while written:
            written = [(fragment, ids) for fragment, ids in written if len(self.missing(ids)) == len(ids)]
            with suppress(tables.Conflict):
                self._append([fragment for fragment, _ in written])
                break
            self._open()
        known = self._store.catalog.find(Features, self._record.key)
        if self._table is not None and (known is None or known.table != self._record.table):
            self._store.catalog.put(lambda: self._record)

    def _open(self) -> None:
        self._table = tables.find(self._uri)
        self._present = None if self._table is None else tables.ById(self._table)

    def _append(self, fragments: list[FragmentMetadata]) -> None:
        if fragments:
            self._table = tables.extend(self._uri, fragments, self._schema, self._table, merge=False)
