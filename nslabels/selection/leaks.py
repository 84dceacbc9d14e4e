"""The two checks for leaks: whether a manifest may still be trained on, and which images a model has seen.

Neither writes, so both work on a read-only store. Images that were registered unread are hashed in memory.
"""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.io.decode import content_hash
from nslabels.progress import Reporter
from nslabels.sources import near_copies
from nslabels.store import Store, lineage, manifests, tables
from nslabels.store.connection import connect, register
from nslabels.store.groups import group_key
from nslabels.store.images import GONE, UNREAD, Images
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Grouping, Iteration, Manifest, Model
from nslabels.store.tables import Ids
from nslabels.threads import cores, map_ahead

Mask = NDArray[np.bool_]

# With more unread images than this, `query` leaves them unread and training screens each one as it comes.
_MAX_READ_FIRST = 100_000
_FILES_AT_ONCE = 64


def has_many_unread(images: Images) -> bool:
    """Return whether there are too many unread images to read before starting."""
    return len(images.table.to_table(["id"], UNREAD, limit=_MAX_READ_FIRST + 1)) > _MAX_READ_FIRST


def usable_rows(store: Store, manifest: Manifest, columns: list[str], reporter: Reporter) -> pa.Table:
    """Return a manifest's rows, for use outside the trainer. A manifest that would leak is refused."""
    require_usable(store, manifest, reporter)
    return manifests.open_manifest(store, manifest).to_table(columns=columns)


def require_usable(store: Store, manifest: Manifest, reporter: Reporter) -> None:
    """Refuse a manifest that would leak outside the trainer, where no image is screened as it is read."""
    ids = tables.ids(manifests.open_manifest(store, manifest))
    _refuse_stale(Images(store), manifest, ids, reporter, read_unread=True)


def require_trainable(store: Store, manifest: Manifest, ids: Ids, reporter: Reporter) -> None:
    """Refuse a manifest, whose images are `ids`, if some have been held out or corrected since it was made."""
    images = Images(store)
    _refuse_stale(images, manifest, ids, reporter, read_unread=not has_many_unread(images))


def _refuse_stale(images: Images, manifest: Manifest, ids: Ids, reporter: Reporter, *, read_unread: bool) -> None:
    def refuse(changed: Iterable[int], what: str, first: str = "") -> None:
        count = _is_in(np.unique(np.fromiter(changed, np.int64)), ids).sum()
        require(
            not count,
            f"{count:,} of the manifest's images have been {what} since it was made. "
            f"{first}Make it again: {manifests.redo_command(manifest)}",
        )

    images.store.require_current_classes(images.store.catalog.get(Iteration, manifest.iteration))
    excluded = "held out, labelled or set aside"
    if images.version != manifest.images_version:
        corrected = _human_labels(images) ^ _human_labels(Images(images.store, manifest.images_version))
        refuse((image for image, _ in corrected), "corrected")
        refuse(images.ids("NOT selectable AND (excluded IS NULL OR excluded <> 'copy')"), excluded)
    has_unread = read_unread and images.has(UNREAD)
    copies = list(_unread_copies(images, ids, images.barred_hashes, reporter)) if has_unread else []
    copies += near_copies.unrecorded(images, ids, reporter, unread=read_unread)
    if copies:
        refuse(copies, excluded, "Run `nslabels add` on their folder first. " if has_many_unread(images) else "")


def _human_labels(images: Images) -> set[tuple[int, str]]:
    rows = images.read(["human_label"], "human_label IS NOT NULL")
    return set(zip(rows["id"].to_pylist(), rows["human_label"].to_pylist(), strict=True))


def held_out_trained_on(images: Images, models: list[Model], ids: Ids, reporter: Reporter) -> Mask:
    """Return which of these val or test images `models` or their ancestors have seen in any form.

    That is the image itself, a copy, a near-copy, or any image of its held-out group.
    """
    learnt = lineage.learnt_from(images, models)
    groups = [each.column for each in images.store.catalog.all(Grouping) if each.column in images.schema.names]
    # Whatever is tied to a held-out image is unselectable, so the pool, which may be huge, is not searched.
    related = images.read(["hash", "near_copy_of", *groups], "NOT selectable")
    labeled = related.filter(learnt.labeled[related["id"].to_numpy()])
    selected = related.filter(learnt.selected[related["id"].to_numpy()])
    trained = pa.concat_tables([labeled, selected])
    hashes = images.by_id.take(ids, ["hash"])["hash"]

    # Training screens each of many unread images for near-copies, as it reads them.
    all_trained = np.flatnonzero(learnt.labeled | learnt.selected)
    unrecorded = near_copies.unrecorded(images, all_trained, reporter, unread=not has_many_unread(images))
    twin_ids = [*trained["near_copy_of"].drop_null().to_pylist(), *unrecorded.values()]
    twins = images.by_id.take(np.array(twin_ids, np.int64), ["hash"])
    seen = _has_content(hashes, labeled["hash"]) | _has_content(hashes, twins["hash"])
    for column in groups:
        seen |= np.isin(ids, _same_group(related, trained, column))

    # No copy of an image was selected, or else got past training's screen, while that image was held out.
    protected = np.ones(len(ids), bool)
    for version in learnt.versions:
        protected &= np.isin(ids, Images(images.store, version).ids("split IN ('val', 'test')"))
    if not protected.all():
        unread = _unread_copies(images, np.flatnonzero(learnt.selected), set(hashes.to_pylist()), reporter)
        copied = _has_content(hashes, selected["hash"]) | _has_content(hashes, pa.array(unread.values(), pa.string()))
        seen |= copied & ~protected
    return seen


def contents_trained_on(images: Images, models: list[Model], hashes: pa.Array, reporter: Reporter) -> Mask:
    """Return which of these contents, of files outside the store, `models` or their ancestors trained on."""
    learnt = lineage.learnt_from(images, models)
    trained = learnt.labeled | learnt.selected
    unread = _unread_copies(images, np.flatnonzero(trained), set(hashes.to_pylist()), reporter)
    seen = _has_content(hashes, pa.array(unread.values(), pa.string()))
    for batch in images.table.to_batches(columns=["id", "hash"]):
        seen |= _has_content(hashes, batch["hash"].filter(trained[batch["id"].to_numpy()]))
    return seen


def _same_group(rows: pa.Table, trained: pa.Table, column: str) -> Ids:
    """Return the ids in `rows` that are in the group of a `trained` image, or of a copy of one."""
    key = group_key(column)
    with connect() as db:
        everything = register(db, "everything", rows)
        learnt = register(db, "learnt", trained)
        found = db.sql(f"""
            SELECT id FROM {everything} WHERE {key} IN (
                SELECT {key} FROM {everything}
                WHERE id IN (SELECT id FROM {learnt}) OR hash IN (SELECT hash FROM {learnt}))""")
        return np.asarray(found.fetchnumpy()["id"], np.int64)


def _unread_copies(images: Images, among: Ids, contents: Collection[str], reporter: Reporter) -> dict[int, str]:
    """Return the content hash, by id, of each unread image `among` these ascending ids that has one of `contents`."""
    if not contents:
        return {}
    unread = images.ids(f"{UNREAD} AND split <> '{GONE}'")
    unread = unread[_is_in(unread, among)]
    if not len(unread):
        return {}
    reader = ImageReader(images)

    def hashed(start: int) -> dict[int, str]:
        files = reader.read(unread[start : start + _FILES_AT_ONCE])
        found = ((file.id, content_hash(file.data)) for file in files if isinstance(file, File))
        return {image: content for image, content in found if content in contents}

    hashes: dict[int, str] = {}
    starts = range(0, len(unread), _FILES_AT_ONCE)
    for start, some in zip(starts, map_ahead(hashed, starts, min(cores(), 16)), strict=True):
        hashes |= some
        reporter.advance("Reading", min(start + _FILES_AT_ONCE, len(unread)), len(unread))
    return hashes


def _has_content(hashes: pa.Array | pa.ChunkedArray, contents: pa.Array | pa.ChunkedArray) -> Mask:
    return np.array(pc.is_in(hashes, contents.drop_null()).to_numpy(zero_copy_only=False), bool)


def _is_in(ids: Ids, ascending: Ids) -> Mask:
    """Return `np.isin`, without its sort of a manifest's many ids."""
    if not len(ascending):
        return np.zeros(len(ids), bool)
    found: Mask = ascending[np.searchsorted(ascending, ids).clip(max=len(ascending) - 1)] == ids
    return found
