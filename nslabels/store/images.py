"""The `images` table: one row for each image ever added, with a dense id and all that has been decided about it."""

import os
import zlib
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.errors import listing, require
from nslabels.options.images import Split
from nslabels.store import Store, is_unicode, tables
from nslabels.store.class_changes import ClassChanges
from nslabels.store.log_state import LogState
from nslabels.store.records import Root

SPLITS: tuple[Split, ...] = get_args(Split)
WITH_LABELS = ("labeled", "val", "test")
HELD_OUT: tuple[Split, ...] = ("val", "test")
# Two more values of `split`.
RETIRED = "retired"  # the user has taken it out of the pool
GONE = "gone"  # its file has changed or is no longer there

TO_LABEL = "split IN ('unlabeled', 'val')"
UNREAD = "hash IS NULL"
TRAINABLE = "split = 'labeled' AND excluded IS NULL"
KNOWN = f"({TRAINABLE}) OR (selectable AND human_label IS NOT NULL)"  # with the pool images that people have labelled
_BARRED = """human_label IS NOT NULL OR (NOT selectable AND (excluded IS NULL OR excluded <> 'copy')
             AND (split <> 'gone' OR last_split IN ('val', 'test')))"""
_FILES_COMPARED = 16  # to recognise a folder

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
        "near_copy_of": pa.int64(),  # the held-out image that it looks like
        "excluded": pa.string(),  # 'rejected', 'dropped', 'leak', 'near-copy', 'group', 'retired' or 'copy'
        "selectable": pa.bool_(),  # in the pool and not excluded: all that `query` needs to read
    }
)
# What the columns above are derived from, together with the decisions. No metadata column starts with an underscore.
HIDDEN = pa.schema(
    {
        "_source_split": pa.string(),  # as `add` was told
        "_source_label": pa.string(),  # as the folder or list spells it
        "_twin": pa.int64(),  # the image that it was found to look like, held out or not
        "_name_key": pa.int32(),  # `search_keys` of its path
        "_hash_key": pa.int32(),  # and of its hash
    }
)


class Images:
    """This is one version of the table, by default the newest. Making and reading it writes nothing."""

    def __init__(self, store: Store, version: int | None = None) -> None:
        self.store = store
        self.uri = store.uri("images")
        self.stored = tables.get(self.uri, version) if version else tables.find(self.uri)
        state = LogState.of(self.stored)
        self.has_log = state is not None  # it has not if it is as format 1 or 2 left it
        self.log = state or LogState()
        if not version:
            store.follow_classes(self.log.classes)

    @property
    def table(self) -> tables.Table:
        require(self.stored is not None, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        assert self.stored is not None
        return self.stored

    @cached_property
    def schema(self) -> pa.Schema:
        """Our columns and the user's, without the hidden ones."""
        if self.stored is None:
            return SCHEMA
        return pa.schema(field for field in self.stored.schema if field.name not in HIDDEN.names)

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
        """Making this scans every id, so a command that opens one version twice shares it."""
        lookup = self.store.image_lookup
        if lookup is None or lookup.table.version != self.version:
            lookup = tables.ById(self.table)
            self.store.image_lookup = lookup
        return lookup

    def read(self, columns: list[str], where: str) -> pa.Table:
        """Return `id` and these columns of the matching rows, in id order. Renamed classes have today's names."""
        if self.stored is None:
            return SCHEMA.empty_table().select(["id", *columns])
        rows = self.stored.to_table(columns=["id", *columns], filter=where)
        for name in {"true_label", "human_label"}.intersection(columns):
            rows = rows.set_column(rows.column_names.index(name), name, self._later_renames.aliased(rows[name]))
        return rows if tables.ascending(rows["id"].to_numpy()) else rows.sort_by("id")

    @cached_property
    def _later_renames(self) -> ClassChanges:
        """Across a merge a version keeps its own names, as the iterations of its time do."""
        then = self.log.classes
        today = self.store.class_changes
        return today if today.aliases != then.aliases and today.merges == then.merges else ClassChanges()

    @cached_property
    def unselectable(self) -> pa.Table:
        """`id`, `split`, `true_label` and `excluded` of all but the usable pool, which may be huge."""
        return self.read(["split", "true_label", "excluded"], "NOT selectable")

    @cached_property
    def barred_hashes(self) -> set[str]:
        """The contents that an image which was registered unread must not have, if it is to be trained on."""
        return set(self.read(["hash"], _BARRED)["hash"].drop_null().to_pylist())

    def with_labels(self, split: Split) -> pa.Table:
        """Return `id` and `true_label` of a split's images that can be trained or scored on."""
        usable = (pc.field("split") == split) & pc.field("true_label").is_valid() & pc.field("excluded").is_null()
        return self.unselectable.filter(usable).select(["id", "true_label"])

    def ids(self, where: str) -> tables.Ids:
        return np.empty(0, np.int64) if self.stored is None else tables.ids(self.stored, where)

    def has(self, where: str) -> bool:
        return self.stored is not None and len(self.stored.to_table(columns=["id"], filter=where, limit=1)) > 0

    def with_hashes(self, hashes: pa.Array) -> tables.Ids:
        """Return the ids of the images with these contents, whether or not their files are still there."""
        if self.stored is None or not len(hashes):
            return np.empty(0, np.int64)
        wanted = {"_hash_key": search_keys(hashes)} if self.has_log else {"hash": hashes}
        rows = tables.take(self.stored, tables.positions_of(self.stored, wanted), ["id", "hash"])
        return tables.distinct(rows.filter(pc.is_in(rows["hash"], hashes))["id"].to_numpy())

    def with_copies(self, ids: tables.Ids, columns: list[str]) -> pa.Table:
        """Return `id`, `hash` and `columns` of these images and of all that share their content, in id order."""
        hashes = self.by_id.take(ids, ["hash"])["hash"].drop_null().unique()
        everyone = tables.distinct(np.concatenate([ids, self.with_hashes(hashes)]))
        return self.by_id.take(everyone, ["id", "hash", *columns])

    def paths(self, ids: tables.Ids) -> pa.ChunkedArray:
        """Return the paths of these images as users see them."""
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
        # One filter for both would read two columns of text for the whole pool, and take four times as long.
        in_pool = self.read(["human_label"], "selectable AND human_label IS NOT NULL")
        parts = [rows.rename_columns(["id", "label"]) for rows in (self.with_labels("labeled"), in_pool)]
        return pa.concat_tables(parts).sort_by("id")

    def class_counts(self) -> Counter[str]:
        """Return how many images of each class `labeled` has."""
        counts = pc.value_counts(self.labeled()["label"]).to_pylist()
        return Counter({row["values"]: row["counts"] for row in counts})

    def declared_classes(self) -> list[str]:
        """Return the classes that need no scan to find: the newest iteration's, then those from `classes add`."""
        changes = self.store.class_changes
        complete = self.store.complete_iterations()
        names = map(changes.current, self.store.classes(complete[-1].classes) if complete else [])
        return list(dict.fromkeys([*filter(None, names), *changes.added]))

    def classes(self) -> list[str]:
        """Return today's classes: the declared ones, then the rest of those that images have as their labels."""
        where = f"split IN {WITH_LABELS} OR (human_label IS NOT NULL AND split <> '{GONE}')"
        rows = self.read(["true_label", "human_label"], where)
        in_use = pc.coalesce(rows["human_label"], rows["true_label"]).unique().drop_null().to_pylist()
        return list(dict.fromkeys([*self.declared_classes(), *sorted(in_use)]))

    def require_classes(self, classes: list[str], owner: str, hint: str) -> None:
        """Refuse a class list that is not the labelled split's, in whatever order.

        It may also have classes that people have added, or given to pool images. Those alone never rule a list out.
        """
        in_split = set(self.with_labels("labeled")["true_label"].unique().to_pylist())
        labeled = sorted(self.class_counts())
        require(
            not in_split or in_split <= set(classes) <= {*labeled, *self.store.class_changes.added},
            f"{owner} and the labelled images have different classes.\n"
            f"  {owner} ({len(classes):,}): {_unshared_first(classes, labeled)}\n"
            f"  labelled images ({len(labeled):,}): {_unshared_first(labeled, classes)}\n{hint}",
        )


def _unshared_first(names: list[str], others: list[str]) -> str:
    shared = set(others)
    return listing(sorted(names, key=shared.__contains__), 20)


def search_keys(texts: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Return a CRC of each text, or -1 for null. Numbers scan ten times faster than text."""
    if texts.null_count == len(texts):
        return pa.repeat(pa.scalar(-1, pa.int32()), len(texts))
    values = texts.cast(pa.binary()).to_numpy(zero_copy_only=False)
    keys = (-1 if value is None else zlib.crc32(value) >> 1 for value in values)
    return pa.array(np.fromiter(keys, np.int32, len(values)))


def prefix(store: Store, root: Root) -> str:
    """Return what goes before an image's stored path to make the path that users see."""
    if not is_unicode(root.location):  # an older release recorded it, and then failed to add anything under it
        return os.path.join(root.location.encode(errors="backslashreplace").decode(), "")
    if root.relative is None:
        return root.location
    key = root.number, root.location
    if key not in store.found_roots:
        store.found_roots[key] = _folder_of(store, root)
    return os.path.join(store.found_roots[key], "")


def prefixes(store: Store) -> list[str]:
    """Return the prefix of each root, in the order of their numbers, which count from 1."""
    return [prefix(store, root) for root in store.catalog.all(Root)]


def _folder_of(store: Store, root: Root) -> str:
    """Return a root's folder. A store that was moved or copied together with its images finds them beside itself."""
    if not root.relative or fs.is_remote(store.path):
        return root.location
    beside = os.path.normpath(os.path.join(store.path, root.relative))
    if beside == root.location or not os.path.isdir(beside):
        return root.location
    # A folder of the same name may be anybody's.
    sample = sample_files(store, root)
    found = count_found(beside, sample)
    if all(digest is None for _, digest in sample):
        return beside if found and not os.path.isdir(root.location) else root.location
    return beside if found > len(sample) / 2 or found > count_found(root.location, sample) else root.location


def sample_files(store: Store, root: Root) -> list[tuple[str, str | None]]:
    """Return the stored path and the hash of a few of a root's images, from all over it."""
    table = tables.find(store.uri("images"))
    if table is None:
        return []
    where = f"root = {root.number} AND split <> '{GONE}'"
    rows = table.to_table(columns=["path", "hash"], filter=where, limit=_FILES_COMPARED * 64)
    spread = rows.to_pylist()[:: max(1, len(rows) // _FILES_COMPARED)]
    return [(row["path"], row["hash"]) for row in spread]


def count_found(folder: str, sample: Iterable[tuple[str, str | None]]) -> int:
    """Return how many of the sample are below `folder`, with the same content if that is known."""
    places = ((os.path.join(folder, path), digest) for path, digest in sample)
    return sum(_has_content(place, digest) for place, digest in places)


def _has_content(place: str, digest: str | None) -> bool:
    try:
        return fs.is_file(place) and digest in (None, fs.digest(place))
    except OSError:
        return False
