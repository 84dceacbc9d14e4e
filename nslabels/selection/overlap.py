"""Which of the images that a model is to be scored on it has learnt from. It goes by content."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.progress import Reporter
from nslabels.sources.unread import read_unread
from nslabels.store import lineage
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.store.tables import Ids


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
