"""Finding or recording the root that a source's images are stored below."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from nslabels import fs
from nslabels.errors import listing, require
from nslabels.progress import Reporter
from nslabels.store import Store, is_unicode
from nslabels.store.connection import connect, define
from nslabels.store.images import GONE, Images, count_found, prefix, prefixes, sample_files
from nslabels.store.records import Root

_SAME_CAMERA = 4.1  # the ratio between ranges of two bits more or less; further apart, sharing would lose detail


def settle_root(store: Store, location: str, loose: bool, reporter: Reporter) -> Root:
    """Return a source's root: a known one, a known one that has moved here, or a new one. This makes the store."""
    require(is_unicode(location), f"The path {location!a} is not valid UTF-8. Rename it, and add it again.")
    store.create()
    catalog = store.catalog
    here = Root(number=0, location=location, relative=_relative(store, location) if loose else None)

    def known() -> Root | None:
        same_kind = (root for root in catalog.all(Root) if root.loose == loose)
        return next((root for root in same_kind if prefix(store, root) == prefix(store, here)), None)

    if here.relative == "":
        store.upgrade()
    # Once the store has moved, a folder is recognised by its files, so record it before `add` sees those change.
    for root in catalog.all(Root):
        if root.relative and is_unicode(root.location) and fs.is_folder(folder := prefix(store, root)):
            _move(store, root, os.path.normpath(folder))
    if loose and not known():
        for root in catalog.all(Root):
            if moved_to := _new_place(store, root, location):
                reporter.note(f"The images that were in {root.location} are now read from {moved_to}.")
                _move(store, root, moved_to)
    return known() or catalog.put(lambda: known() or replace(here, number=catalog.next_number(Root)))


def raise_white(store: Store, number: int, kind: str, white: float, reporter: Reporter) -> None:
    """Widen the range that a root's deep images are shown in. One rule for all keeps their brightness comparable.

    Roots whose ranges are near each other share the widest, since a small val folder may have no bright image.
    """
    root = store.catalog.get(Root, number)
    if white <= root.whites.get(kind, 0):
        return
    others = [other for other in store.catalog.all(Root) if other.number != number and kind in other.whites]
    near = [other for other in others if 1 / _SAME_CAMERA <= other.whites[kind] / white <= _SAME_CAMERA]
    shared = max([white, *(other.whites[kind] for other in near)])
    far = [other.whites[kind] for other in others if other not in near]
    differs = f" Other sources use {max(far):g}, so brightness differs." if far else ""
    widened = [each for each in [root, *near] if each.whites.get(kind, 0) < shared]
    places = listing(each.location for each in widened)
    reporter.note(f"Deep {kind} images in {places} are scaled so that {shared:g} is white.{differs}")
    for each in widened:
        store.catalog.put(partial(replace, each, whites=each.whites | {kind: shared}))


def query_below(images: Images, root: Root, select: str, other: pa.Table) -> pa.Table:
    """Run a query over `other` and `here`: the current images below `root`, whichever source brought them."""
    with connect() as db:
        db.register("stored", images.table)
        db.register("other", other)
        roots = define(db, "roots", prefixes(images.store))
        return db.sql(f"""
            WITH here AS (
                SELECT id, {roots}[root] || path AS full_path, split, corrected_at FROM stored
                WHERE split <> '{GONE}' AND (blobs IS NULL) = {root.loose}
                  AND starts_with(full_path, {roots}[{root.number}])
            ) {select}""").to_arrow_table()


def _move(store: Store, root: Root, folder: str) -> None:
    relative = _relative(store, folder)
    if (root.location, root.relative) != (folder, relative):
        store.catalog.put(partial(replace, root, location=folder, relative=relative))


def _relative(store: Store, folder: str) -> str:
    return "" if fs.is_remote(store.path) or fs.is_remote(folder) else os.path.relpath(folder, store.path)


def _new_place(store: Store, root: Root, added: str) -> str | None:
    """Return where a vanished folder is now: `added` itself or, if that was its parent, a folder below it."""
    if not root.loose or fs.is_folder(prefix(store, root)):
        return None
    # Names alone prove nothing, so images that were never read can't vouch for a folder.
    sample = [(path, digest) for path, digest in sample_files(store, root) if digest]
    parts = Path(root.location.removeprefix(fs.S3)).parts
    for start in range(len(parts), 0, -1):
        folder = os.path.join(added, *parts[start:])
        if count_found(folder, sample) > len(sample) / 2:
            return folder
    return None
