"""Whether a manifest may still be trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.sources.lazy import read_unread
from nslabels.store import Store, lineage, manifests, tables
from nslabels.store.images import UNREAD, Images
from nslabels.store.records import Manifest, Model
from nslabels.store.tables import Ids

_MAX_READ_FIRST = 100_000


def usable_rows(store: Store, manifest: Manifest, columns: list[str], reporter: Reporter) -> pa.Table:
    """A manifest's rows, unless some have been held out or corrected since it was made."""
    rows = manifests.open_manifest(store, manifest).to_table(columns=columns)
    read_unread(store, rows["id"].to_numpy(), reporter)
    refuse_stale(store, manifest, rows["id"].to_numpy())
    return rows


def require_trainable(store: Store, manifest: Manifest, ids: tables.Ids, reporter: Reporter) -> None:
    """The same check of a manifest's `ids`. Many unread images are left for training to screen as it reads them."""
    if Images(store).table.count_rows(UNREAD) <= _MAX_READ_FIRST:
        read_unread(store, ids, reporter)
    refuse_stale(store, manifest, ids)


def refuse_stale(store: Store, manifest: Manifest, ids: tables.Ids) -> None:
    now, then = Images(store), Images(store, manifest.images_version)
    if now.table.version == then.table.version:
        return
    corrected = {*_corrections(now)} ^ {*_corrections(then)}
    for barred, what in (
        (np.array([image for image, _ in corrected], np.int64), "corrected"),
        (now.ids("NOT selectable AND (excluded IS NULL OR excluded <> 'copy')"), "held out, labelled or set aside"),
    ):
        count = _count_among(np.unique(barred), ids)
        require(
            not count,
            f"{count:,} of the manifest's images have been {what} since it was made. "
            f"Make it again: {manifests.redo_command(manifest)}",
        )


def _corrections(images: Images) -> list[tuple[int, str]]:
    rows = images.read(["human_label"], "human_label IS NOT NULL")
    return list(zip(rows["id"].to_pylist(), rows["human_label"].to_pylist(), strict=True))


def _count_among(some: tables.Ids, ordered: tables.Ids) -> int:
    return int((ordered[np.searchsorted(ordered, some).clip(max=len(ordered) - 1)] == some).sum())


def held_out_trained_on(images: Images, models: list[Model], ids: Ids, reporter: Reporter) -> NDArray[np.bool_]:
    """For val or test images of the store. Their copies are all unselectable, so the pool is not searched."""
    store, learnt = images.store, lineage.learnt_from(images, models)
    hashes = images.by_id.take(ids, ["hash"])["hash"].combine_chunks()
    found = _among(images, learnt.labeled, hashes, "NOT selectable")
    # No copy of an image was selected, or else got past training's screen, while it was held out.
    held = [np.isin(ids, Images(store, version).ids("split IN ('val', 'test')")) for version in learnt.versions]
    if not np.all(held):
        read_unread(store, np.flatnonzero(learnt.selected), reporter)
        found |= _among(Images(store), learnt.selected, hashes, "NOT selectable") & ~np.all(held, 0)
    return found


def contents_trained_on(images: Images, models: list[Model], hashes: pa.Array, reporter: Reporter) -> NDArray[np.bool_]:
    learnt = lineage.learnt_from(images, models)
    read_unread(images.store, np.flatnonzero(learnt.selected), reporter)
    return _among(Images(images.store), learnt.labeled | learnt.selected, hashes, None)


def _among(images: Images, seen: NDArray[np.bool_], hashes: pa.Array, where: str | None) -> NDArray[np.bool_]:
    found = np.zeros(len(hashes), bool)
    for batch in images.table.to_batches(columns=["id", "hash"], filter=where):
        ids = batch["id"].to_numpy()
        used = batch["hash"].filter((ids < len(seen)) & seen.take(ids, mode="clip")).drop_null()
        found |= pc.is_in(hashes, used).to_numpy(zero_copy_only=False)
    return found
