"""Images that are registered by path alone, and read only when their pixels are needed."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.io.paths import common_folder, unslashed
from nslabels.progress import Reporter
from nslabels.sources.entries import Entry, Source
from nslabels.sources.roots import settle_root
from nslabels.sources.sync import SourceSync
from nslabels.store import Store, tables
from nslabels.store.images import GONE, UNREAD, Images, prefixes
from nslabels.store.revision import conform, revise

_ROWS_AT_ONCE = 4 * tables.FRAGMENT_ROWS


def add_unread(store: Store, paths: pa.ChunkedArray, reporter: Reporter) -> int:
    """Add these absolute paths, none of them known, to the pool. Returns the first of their consecutive ids."""
    store.create()
    folder = common_folder(paths)
    root = settle_root(store, unslashed(folder), True, reporter)
    first_id = Images(store).count
    for start in range(0, len(paths), _ROWS_AT_ONCE):
        images, some = Images(store), paths.slice(start, _ROWS_AT_ONCE)
        if images.count != first_id + start:
            raise tables.Conflict("Another command added images meanwhile. Run this one again when that has ended.")
        rows = {
            "id": np.arange(len(some)) + first_id + start,
            "root": pa.repeat(root.number, len(some)),
            "path": pc.utf8_slice_codeunits(some, len(folder)),
            "split": pa.repeat("unlabeled", len(some)),
        }
        revise(images, conform(pa.table(rows), images.schema))
    return first_id


def read_unread(store: Store, among: tables.Ids | None, reporter: Reporter) -> None:
    """Learn the content of unread images, so that they are checked for leaks like any other."""
    images = Images(store)
    ids = images.ids(UNREAD)
    if not len(ids := ids if among is None else ids[np.isin(ids, among)]):
        return
    rows = images.by_id.take(ids, ["root", "path", "split"]).filter(pc.field("split") != GONE)
    for root in rows["root"].unique().to_pylist():
        names = rows.filter(pc.equal(rows["root"], root))["path"]
        entries = (Entry(name, None) for chunk in names.chunks for name in chunk.to_pylist())
        folder = unslashed(prefixes(store)[root - 1])
        source = Source(location=folder, loose=True, entries=entries, total=len(names))
        SourceSync(store, source, None, reporter).run("Reading")
