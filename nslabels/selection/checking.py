"""Whether a manifest may still be trained on."""

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.sources.unread import read_unread
from nslabels.store import Store, manifests, tables
from nslabels.store.images import UNREAD, Images
from nslabels.store.records import Manifest

_MOST_READ_FIRST = 100_000


def usable_rows(store: Store, manifest: Manifest, columns: list[str], reporter: Reporter) -> pa.Table:
    """A manifest's rows, unless some have been held out or corrected since it was made."""
    rows = manifests.open_manifest(store, manifest).to_table(columns=columns)
    read_unread(store, rows["id"].to_numpy(), reporter)
    refuse_stale(store, manifest, rows["id"].to_numpy())
    return rows


def require_trainable(store: Store, manifest: Manifest, ids: tables.Ids, reporter: Reporter) -> None:
    """The same check of a manifest's `ids`. Many unread images are left for training to screen as it reads them."""
    if Images(store).table.count_rows(UNREAD) <= _MOST_READ_FIRST:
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
