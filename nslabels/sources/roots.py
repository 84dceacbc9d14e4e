"""Finding or recording the root that a source's images hang under."""

import os
from contextlib import suppress
from dataclasses import replace

from nslabels.pixels import content_hash
from nslabels.pixels.unusable import Unusable
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.files import read_file
from nslabels.store.images import GONE, Images, prefix
from nslabels.store.records import Root

_FILES_COMPARED = 16


def settle_root(store: Store, location: str, loose: bool, reporter: Reporter) -> Root:
    """A source's root: a known one, a known one that has moved here, or a new one."""
    catalog = store.catalog
    here = Root(number=0, location=location, relative=os.path.relpath(location, store.path) if loose else None)

    def known() -> Root | None:
        same_kind = (root for root in catalog.all(Root) if root.loose == loose)
        return next((root for root in same_kind if prefix(store, root) == prefix(store, here)), None)

    if root := known():
        return root
    if loose and (moved := next((root for root in catalog.all(Root) if _has_moved(store, root, location)), None)):
        reporter.note(f"The images that were in {moved.location} are now read from {location}.")
        return catalog.put(lambda: replace(moved, location=location, relative=here.relative))
    return catalog.put(lambda: known() or replace(here, number=catalog.next_number(Root)))


def raise_white(store: Store, number: int, kind: str, white: float, reporter: Reporter) -> None:
    """Widen the range that a root's deep images are shown in. One rule for all keeps their brightness comparable."""
    root = store.catalog.get(Root, number)
    if white > root.whites.get(kind, 0):
        others = {other.whites[kind] for other in store.catalog.all(Root) if other != root and kind in other.whites}
        differs = f" Other sources use {max(others - {white}):g}, so brightness differs." if others - {white} else ""
        reporter.note(f"Deep {kind} images in {root.location} are scaled so that {white:g} is white.{differs}")
        store.catalog.put(lambda: replace(root, whites=root.whites | {kind: white}))


def _has_moved(store: Store, root: Root, folder: str) -> bool:
    """Its own folder is gone, and most of its first files are in `folder`, unchanged."""
    if not root.loose or os.path.isdir(prefix(store, root)) or (images := Images(store).stored) is None:
        return False
    where = f"root = {root.number} AND split <> '{GONE}'"
    rows, same = images.to_table(columns=["path", "hash"], filter=where, limit=_FILES_COMPARED).to_pylist(), 0
    for row in rows:
        with suppress(Unusable):
            same += content_hash(read_file(os.path.join(folder, row["path"]))) == row["hash"]
    return same > len(rows) / 2
