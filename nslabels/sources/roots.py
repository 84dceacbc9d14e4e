"""Finding or recording the root that a source's images hang under."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nslabels import fs
from nslabels.io.decode import content_hash
from nslabels.limits import BadImage
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.images import GONE, Images, prefix
from nslabels.store.reader import read_file
from nslabels.store.records import Root

_FILES_COMPARED = 16


def settle_root(store: Store, location: str, loose: bool, reporter: Reporter) -> Root:
    """A source's root: a known one, a known one that has moved here, or a new one."""
    catalog = store.catalog
    here = Root(number=0, location=location, relative=_relative(store, location) if loose else None)

    def known() -> Root | None:
        same_kind = (root for root in catalog.all(Root) if root.loose == loose)
        return next((root for root in same_kind if prefix(store, root) == prefix(store, here)), None)

    if here.relative == "":
        store.upgrade()
    if loose and not known():
        for root in catalog.all(Root):
            if folder := _new_place(store, root, location):
                reporter.note(f"The images that were in {root.location} are now read from {folder}.")
                catalog.put(partial(replace, root, location=folder, relative=_relative(store, folder)))
    return known() or catalog.put(lambda: known() or replace(here, number=catalog.next_number(Root)))


def raise_white(store: Store, number: int, kind: str, white: float, reporter: Reporter) -> None:
    """Widen the range that a root's deep images are shown in. One rule for all keeps their brightness comparable."""
    root = store.catalog.get(Root, number)
    if white > root.whites.get(kind, 0):
        others = {other.whites[kind] for other in store.catalog.all(Root) if other != root and kind in other.whites}
        differs = f" Other sources use {max(others - {white}):g}, so brightness differs." if others - {white} else ""
        reporter.note(f"Deep {kind} images in {root.location} are scaled so that {white:g} is white.{differs}")
        store.catalog.put(lambda: replace(root, whites=root.whites | {kind: white}))


def _relative(store: Store, folder: str) -> str:
    return "" if fs.is_remote(store.path) or fs.is_remote(folder) else os.path.relpath(folder, store.path)


def _new_place(store: Store, root: Root, added: str) -> str | None:
    """Where a vanished folder is now: `added` itself or, if that was its parent, a folder below it."""
    if not root.loose or fs.is_folder(prefix(store, root)) or (images := Images(store).stored) is None:
        return None
    where = f"root = {root.number} AND split <> '{GONE}'"
    rows = images.to_table(columns=["path", "hash"], filter=where, limit=_FILES_COMPARED).to_pylist()
    parts = Path(root.location.removeprefix(fs.S3)).parts
    for start in range(len(parts), 0, -1):
        folder, same = os.path.join(added, *parts[start:]), 0
        for row in rows:
            with suppress(BadImage):
                same += content_hash(read_file(os.path.join(folder, row["path"]))) == row["hash"]
        if same > len(rows) / 2:
            return folder
    return None
