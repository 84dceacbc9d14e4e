"""Images that have left their source: marking them as gone, and passing what they had to renamed files."""

import os
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.sources.roots import query_below
from nslabels.store import Store, tables
from nslabels.store.connection import connect
from nslabels.store.images import GONE, SCHEMA, WITH_LABELS, Images, prefix
from nslabels.store.records import Root
from nslabels.store.revision import Revision, revise

Row = dict[str, Any]  # of the `images` table


def mark_gone(
    store: Store, root: Root, scopes: tuple[str, ...], seen: tables.Ids, first_new_id: int, keep_places: bool
) -> Counter[str]:
    """Mark the images below `scopes` that were not `seen`, and return how many are `gone` and `kept`.

    With `keep_places`, a file that was renamed keeps its split and label, as any known image would.
    """
    counts = Counter[str]()

    def plan(images: Images) -> Revision:
        absent = _absent(images, root, scopes, np.setdiff1d(np.arange(first_new_id), seen))
        left = absent if root.loose else _replaced(images, absent, seen)
        gone = tables.distinct(np.concatenate([left, _superseded(images)]))
        counts["gone"] = len(gone)
        counts["kept"] = len(absent) - len(left)
        if not len(gone):
            return Revision()
        family = images.with_copies(gone, [])["id"].to_numpy()
        rows = images.by_id.take(family, images.table.schema.names)
        changed = _after_leaving(images, rows.to_pylist(), set(gone.tolist()), first_new_id if keep_places else None)
        return Revision(rows=pa.Table.from_pylist(changed, rows.schema))

    revise(store, plan)
    return counts


def _after_leaving(images: Images, rows: list[Row], gone: set[int], first_new_id: int | None) -> list[Row]:
    """Return the rows that change: those that are `gone`, and the later copies that inherit from them."""
    left = {row["hash"]: row for row in rows if row["id"] in gone and row["hash"]}
    metadata = images.schema.names[len(SCHEMA) :]
    classes: set[str | None] = set(images.classes()) if first_new_id is not None else set()
    changed = []
    for row in rows:
        if row["id"] in gone:
            changed.append(row | {"split": GONE, "last_split": row["split"]})
            continue
        old = left.get(row["hash"])
        if old is None or row["split"] == GONE or row["id"] < old["id"]:
            continue
        heir = row | {name: old[name] for name in metadata if row[name] is None}
        is_new_in_pool = first_new_id is not None and row["id"] >= first_new_id and row["_source_split"] == "unlabeled"
        if is_new_in_pool and old["_source_split"] in WITH_LABELS:
            # It may have been dragged to another class's folder.
            in_class_folder = images.store.class_changes.current(row["_source_label"] or "") in classes
            label = row["_source_label"] if in_class_folder else old["_source_label"]
            heir |= {"_source_split": old["_source_split"], "_source_label": label}
        if heir != row:
            changed.append(heir)
    return changed


def _absent(images: Images, root: Root, scopes: tuple[str, ...], unseen: tables.Ids) -> tables.Ids:
    """Return those of `unseen` whose paths start with one of `scopes`, and which are not on disk either."""
    if not len(unseen) or not scopes:
        return np.empty(0, np.int64)
    rows = query_below(images, root, "FROM here SEMI JOIN other USING (id)", pa.table({"id": unseen})).to_pylist()
    within = (row for row in rows if row["full_path"].startswith(scopes))
    return np.array([row["id"] for row in within if not (root.loose and _exists(row["full_path"]))], np.int64)


def _exists(path: str) -> bool:
    return fs.is_file(path) if fs.is_remote(path) else os.path.lexists(path)


def _replaced(images: Images, absent: tables.Ids, seen: tables.Ids) -> tables.Ids:
    """Return the absent members that the archive now has under other names. The store has the rest's only copy."""
    if not len(absent):
        return absent
    keys = ["hash", "_source_split"]
    found = images.by_id.take(absent, ["id", *keys]).join(images.by_id.take(seen, keys), keys, join_type="left semi")
    return tables.distinct(found["id"].to_numpy())


def _superseded(images: Images) -> tables.Ids:
    """Return the images whose whole folder has vanished, and that have a copy elsewhere to take over."""
    store = images.store
    loose = (root for root in store.catalog.all(Root) if root.loose)
    lost = [root.number for root in loose if not fs.is_folder(prefix(store, root))]
    if not lost:
        return np.empty(0, np.int64)
    with connect() as db:
        db.register("stored", images.table)
        found = db.execute(
            f"""SELECT id FROM (FROM stored WHERE list_contains($lost, root) AND split <> '{GONE}')
                SEMI JOIN (FROM stored WHERE NOT list_contains($lost, root) AND split <> '{GONE}')
                USING (hash, _source_split)""",
            {"lost": lost},
        )
        return np.array([image for (image,) in found.fetchall()], np.int64)
