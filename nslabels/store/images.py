"""The `images` table: one row for each image ever added, with a dense id."""

import os
from collections import Counter
from functools import cached_property
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.errors import listing, require
from nslabels.options.images import Split
from nslabels.store import Store, tables
from nslabels.store.records import Root

SPLITS: tuple[Split, ...] = get_args(Split)
WITH_LABELS = ("labeled", "val", "test")
# Two more values of `split`.
RETIRED = "retired"  # the user has taken it out of the pool
GONE = "gone"  # its file has changed or is no longer there

TO_LABEL = "split IN ('unlabeled', 'val')"
UNREAD = "hash IS NULL"
TRAINABLE = "split = 'labeled' AND excluded IS NULL"
KNOWN = f"({TRAINABLE}) OR (selectable AND human_label IS NOT NULL)"  # with the pool images that people have labelled
_BARRED = """human_label IS NOT NULL OR (NOT selectable AND (excluded IS NULL OR excluded <> 'copy')
             AND (split <> 'gone' OR last_split IN ('val', 'test')))"""

# Users' metadata columns follow these.
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "root": pa.int32(),
        "path": pa.string(),
        "split": pa.string(),
        "last_split": pa.string(),  # of an image that has gone
        "true_label": pa.string(),
        "hash": pa.string(),  # this and the next five are null until the file has been read
        "width": pa.int32(),
        "height": pa.int32(),
        "plain": pa.bool_(),
        "file_size": pa.int64(),
        "file_mtime": pa.int64(),
        "blobs": pa.string(),  # the table that keeps its bytes, if the store does
        "human_label": pa.string(),
        "rejected": pa.bool_(),
        "corrected_at": pa.timestamp("us"),
        "near_copy_of": pa.int64(),  # the held-out image that `infer --embeddings` found it to be
        "excluded": pa.string(),  # why it is not used: 'rejected', 'leak', 'near-copy', 'group', 'retired' or 'copy'
        "selectable": pa.bool_(),  # in the pool and not excluded: all that `query` needs to read
    }
)


class Images:
    """One version of the table: by default the newest."""

    def __init__(self, store: Store, version: int | None = None) -> None:
        self.store = store
        self.uri = store.uri("images")
        self.stored = tables.get(self.uri, version) if version else tables.find(self.uri)

    @property
    def table(self) -> tables.Table:
        require(self.stored is not None, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        assert self.stored is not None
        return self.stored

    @property
    def schema(self) -> pa.Schema:
        return SCHEMA if self.stored is None else self.stored.schema

    @property
    def count(self) -> int:
        return 0 if self.stored is None else self.stored.count_rows()

    @property
    def version(self) -> int:
        """The number with which `Images(store, version)` gives this state back, decisions included."""
        return self.table.version

    def pin(self) -> int:
        """Keep this state from `gc`, and return its version. Call it before a record names that version."""
        return tables.pin(self.table)

    @cached_property
    def by_id(self) -> tables.ById:
        return tables.ById(self.table)

    def read(self, columns: list[str], where: str) -> pa.Table:
        """The matching rows, in id order."""
        if self.stored is None:
            return SCHEMA.empty_table().select(["id", *columns])
        rows = self.stored.to_table(columns=["id", *columns], filter=where)
        return rows if tables.ascending(rows["id"].to_numpy()) else rows.sort_by("id")

    @cached_property
    def unselectable(self) -> pa.Table:
        """`id`, `split`, `true_label` and `excluded` of all but the usable pool, which may be huge."""
        return self.read(["split", "true_label", "excluded"], "NOT selectable")

    @cached_property
    def barred_hashes(self) -> set[str]:
        """The contents that an image which was registered unread must not have, if it is to be trained on."""
        return set(self.read(["hash"], _BARRED)["hash"].drop_null().to_pylist())

    def with_labels(self, split: Split) -> pa.Table:
        """`id` and `true_label` of a split's images that can be trained or scored on."""
        usable = (pc.field("split") == split) & pc.field("true_label").is_valid() & pc.field("excluded").is_null()
        return self.unselectable.filter(usable).select(["id", "true_label"])

    def ids(self, where: str) -> tables.Ids:
        return np.empty(0, np.int64) if self.stored is None else tables.ids(self.stored, where)

    def has(self, where: str) -> bool:
        return self.stored is not None and len(self.stored.to_table(columns=["id"], filter=where, limit=1)) > 0

    def paths(self, ids: tables.Ids) -> pa.ChunkedArray:
        """As users see them."""
        return self.full_paths(self.by_id.take(ids, ["root", "path"]))

    def full_paths(self, rows: pa.Table) -> pa.ChunkedArray:
        return pc.binary_join_element_wise(self._prefixes.take(rows["root"]), rows["path"], "")

    @cached_property
    def _prefixes(self) -> pa.Array:
        return pa.array(["", *prefixes(self.store)])

    def labeled(self) -> pa.Table:
        """Return `id` and `label` of the images to learn from, in id order.

        They are the labelled split and the pool images that people have labelled, less all that are excluded.
        """
        return self._labeled

    @cached_property
    def _labeled(self) -> pa.Table:
        rows = self.read(["true_label", "human_label"], KNOWN)
        return pa.table({"id": rows["id"], "label": pc.coalesce(rows["human_label"], rows["true_label"])})

    def class_counts(self) -> Counter[str]:
        """How many labelled images each class has to train on."""
        return self._class_counts

    @cached_property
    def _class_counts(self) -> Counter[str]:
        counts = pc.value_counts(self.labeled()["label"]).to_pylist()
        return Counter({row["values"]: row["counts"] for row in counts})

    def require_classes(self, classes: list[str], owner: str, hint: str) -> None:
        """Refuse a class list that is not the labelled split's, in whatever order.

        It may also have classes that people have given to pool images. Those alone never rule a list out.
        """
        in_split = set(self.with_labels("labeled")["true_label"].unique().to_pylist())
        labeled = sorted(self.class_counts())
        require(
            not in_split or in_split <= set(classes) <= set(labeled),
            f"{owner} and the labelled images have different classes.\n"
            f"  {owner} ({len(classes):,}): {_unshared_first(classes, labeled)}\n"
            f"  labelled images ({len(labeled):,}): {_unshared_first(labeled, classes)}\n{hint}",
        )


def _unshared_first(names: list[str], others: list[str]) -> str:
    shared = set(others)
    return listing(sorted(names, key=shared.__contains__), 20)


def prefix(store: Store, root: Root) -> str:
    """What goes before an image's stored path to make the path that users see."""
    if root.relative is None:
        return root.location
    if not root.relative or fs.is_remote(store.path):
        return os.path.join(root.location, "")
    # A store that was moved or copied together with its images finds them beside itself.
    beside = os.path.normpath(os.path.join(store.path, root.relative))
    return os.path.join(beside if os.path.isdir(beside) else root.location, "")


def prefixes(store: Store) -> list[str]:
    """For the roots in the order of their numbers, which count from 1."""
    return [prefix(store, root) for root in store.catalog.all(Root)]
