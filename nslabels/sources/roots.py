"""Finding or recording the root that a source's images hang under."""

import os
from dataclasses import replace

from nslabels.pixels import content_hash
from nslabels.progress import Reporter
from nslabels.sources.entries import Source
from nslabels.store import Store
from nslabels.store.files import read_file
from nslabels.store.images import RETIRED, Images, prefix
from nslabels.store.records import Root

_FILES_COMPARED = 16


def settle_root(store: Store, source: Source, reporter: Reporter) -> Root:
    """The source's root: a known one, a known one that has moved here, or a new one."""
    catalog = store.catalog
    relative = os.path.relpath(source.location, store.path) if source.loose else None
    here = Root(number=0, location=source.location, relative=relative)

    def known() -> Root | None:
        return next((root for root in catalog.all(Root) if prefix(store, root) == prefix(store, here)), None)

    if root := known():
        return root
    for root in catalog.all(Root):
        if source.loose and root.relative is not None and _has_moved(store, root, source.location):
            reporter.note(f"The images that were in {root.location} are now read from {source.location}.")
            moved = replace(root, location=source.location, relative=relative)
            return catalog.put(lambda: moved)  # noqa: B023
    return catalog.put(lambda: known() or replace(here, number=catalog.next_number(Root)))


def raise_white(store: Store, root: Root, white: float, reporter: Reporter) -> Root:
    """Widen the range that the root's deep images are shown in. One rule for all keeps their brightness comparable."""
    if white <= root.white:
        return root
    reporter.note(f"Images of more than 8 bits in {root.location} are scaled so that {white:g} is white.")
    return store.catalog.put(lambda: replace(root, white=white))


def _has_moved(store: Store, root: Root, folder: str) -> bool:
    """Its own folder is gone, and most of its first files are in `folder`, unchanged."""
    images = Images(store).stored
    if images is None or os.path.isdir(prefix(store, root)):
        return False
    where = f"root = {root.number} AND split <> '{RETIRED}'"
    rows = images.to_table(columns=["path", "hash"], filter=where, limit=_FILES_COMPARED).to_pylist()
    files = [(os.path.join(folder, row["path"]), row["hash"]) for row in rows]
    same = sum(os.path.isfile(path) and content_hash(read_file(path)) == digest for path, digest in files)
    return same > len(files) / 2
