"""Images at a model's size, kept on request so that later passes need not decode them. They are exact, and large."""

import json
import math
from contextlib import suppress

import numpy as np
import pyarrow as pa
import xxhash

from nslabels.store import Store, tables
from nslabels.store.records import Root

PREFIX = "crops_"
# Lance would compress values this large, and reading them would then take longer than decoding the files.
SCHEMA = pa.schema(
    [("id", pa.int64()), pa.field("rgb", pa.large_binary(), metadata={"lance-encoding:compression": "none"})]
)


def uri(store: Store, geometry: object) -> str:
    """Return the address of the table for one size and way of cropping."""
    # Images of more than 8 bits look different once their scale has widened.
    scales = [(root.number, root.whites) for root in store.catalog.all(Root) if root.whites]
    return store.uri(PREFIX + xxhash.xxh3_64_hexdigest(json.dumps([geometry, scales]).encode()))


def record_batch(ids: tables.Ids, pixels: np.ndarray) -> pa.RecordBatch:
    """Return the table's rows for uint8 (n, h, w, 3) crops."""
    offsets = np.arange(len(ids) + 1) * math.prod(pixels.shape[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(pixels))]
    return pa.record_batch([ids, pa.Array.from_buffers(pa.large_binary(), len(ids), buffers)], schema=SCHEMA)


def append(uri: str, rows: pa.Table) -> None:
    fragments = tables.write(uri, rows)
    while True:
        with suppress(tables.Conflict):
            tables.extend(uri, fragments, SCHEMA, tables.find(uri), merge=False)
            return
