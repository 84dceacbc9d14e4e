"""Images that are registered by path alone, and read only when their pixels are needed."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.io.paths import unslashed
from nslabels.progress import Reporter
from nslabels.sources.contents import Inspector
from nslabels.sources.entries import Entry, Source
from nslabels.sources.near_copies import find_near_copies
from nslabels.sources.roots import settle_root
from nslabels.sources.sync import SourceSync
from nslabels.store import Store, tables
from nslabels.store.images import GONE, UNREAD, Images, prefixes
from nslabels.store.revision import Revision, revise


def add_unread(store: Store, folder: str, batches: Iterable[pa.Array], reporter: Reporter) -> int:
    """Add absolute paths below `folder` to the pool, and return the first of their consecutive ids.

    None of them may be known. Each batch is a commit.
    """
    root = settle_root(store, unslashed(folder), True, reporter)
    first_id = next_id = Images(store).count

    def plan(paths: pa.Array, images: Images) -> Revision:
        if images.count != next_id:
            raise tables.Conflict("Another command added images meanwhile. Run this one again when that has ended.")
        rows = {
            "id": np.arange(len(paths)) + next_id,
            "root": pa.repeat(pa.scalar(root.number, pa.int32()), len(paths)),
            "path": pc.utf8_slice_codeunits(paths, len(folder)).cast(pa.string()),
            "selectable": pa.repeat(True, len(paths)),
        }
        rows |= dict.fromkeys(["split", "_source_split"], pa.repeat("unlabeled", len(paths)))
        return Revision(rows=pa.table(rows), derived=True)

    for paths in batches:
        revise(store, partial(plan, paths))
        next_id += len(paths)
    return first_id


def read_unread(store: Store, among: tables.Ids | None, reporter: Reporter) -> None:
    """Learn the content of unread images, so that they are checked for leaks like any other."""
    images = Images(store)
    if among is None:
        ids = images.ids(UNREAD)
    elif len(among) <= tables.SCAN_ROWS and images.count:  # few enough to look up, and not scan for
        ids = tables.distinct(among[images.by_id.take(among, ["hash"])["hash"].is_null().to_numpy()])
    else:
        ids = np.intersect1d(images.ids(UNREAD), among)
    if not len(ids):
        return
    rows = images.by_id.take(ids, ["root", "path", "split"]).filter(pc.field("split") != GONE)
    for root in rows["root"].unique().to_pylist():
        names = rows.filter(pc.equal(rows["root"], root))["path"]
        entries = (Entry(name, None) for chunk in names.chunks for name in chunk.to_pylist())
        folder = unslashed(prefixes(store)[root - 1])
        source = Source(location=folder, loose=True, entries=entries, total=len(names))
        with Inspector() as inspector:
            SourceSync(store, source, None, reporter).run(inspector, "Reading")
    find_near_copies(store, reporter)
