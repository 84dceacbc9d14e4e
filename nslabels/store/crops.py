"""Images at a model's size, kept on request so that later passes need not decode them. They are exact, and large."""

import json
from contextlib import suppress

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
    """Of the table for one size and way of cropping. Deep images look different once their scale has widened."""
    scales = [(root.number, root.whites) for root in store.catalog.all(Root) if root.whites]
    return store.uri(PREFIX + xxhash.xxh3_64_hexdigest(json.dumps([geometry, scales]).encode()))


def append(uri: str, rows: pa.Table) -> None:
    fragments = tables.write(uri, rows)
    while True:
        with suppress(tables.Conflict):
            tables.extend(uri, fragments, SCHEMA, tables.find(uri), merge=False)
            return
