"""Asking which images the store has under a source, and which of them have left it."""

import os

import numpy as np
import pyarrow as pa

from nslabels import places
from nslabels.relations.session import connect, define
from nslabels.store import tables
from nslabels.store.images import GONE, Images, prefix, prefixes
from nslabels.store.records import Root
from nslabels.store.revision import edit


def under(images: Images, root: Root, select: str, other: pa.Table) -> pa.Table:
    """Run a query over `other` and `here`: the current images below `root`, whichever source brought them."""
    with connect() as db:
        db.register("stored", images.table)
        db.register("other", other)
        roots = define(db, "roots", prefixes(images.store))
        return db.sql(f"""
            WITH here AS (
                SELECT id, {roots}[root] || path AS full_path FROM stored
                WHERE split <> '{GONE}' AND (blobs IS NULL) = {root.loose}
                  AND starts_with(full_path, {roots}[{root.number}])
            ) {select}""").to_arrow_table()


def missing(images: Images, root: Root, scopes: tuple[str, ...], unseen: tables.Ids) -> list[int]:
    """Those of `unseen` whose paths start with one of `scopes`, and which are not on disk either."""
    if not len(unseen) or not scopes:
        return []
    rows = under(images, root, "FROM here SEMI JOIN other USING (id)", pa.table({"id": unseen})).to_pylist()
    return [r["id"] for r in rows if r["full_path"].startswith(scopes) and not _exists(r["full_path"])]


def _exists(path: str) -> bool:
    return places.is_file(path) if places.is_remote(path) else os.path.lexists(path)


def superseded(images: Images) -> list[int]:
    """Images whose whole folder has vanished, and that have a copy in the same split elsewhere to take over."""
    store = images.store
    lost = [r.number for r in store.catalog.all(Root) if r.loose and not places.is_folder(prefix(store, r))]
    if not lost:
        return []
    with connect() as db:
        db.register("stored", images.table)
        found = db.execute(
            f"""SELECT id FROM (FROM stored WHERE list_contains($lost, root) AND split <> '{GONE}')
                SEMI JOIN (FROM stored WHERE NOT list_contains($lost, root)) USING (hash, split)""",
            {"lost": lost},
        )
        return [image for (image,) in found.fetchall()]


def mark_gone(images: Images, ids: list[int]) -> None:
    if ids:
        distinct = np.unique(ids)
        edit(images, distinct, split=GONE, last_split=images.by_id.take(distinct, ["split"])["split"])
