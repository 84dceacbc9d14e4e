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
    seen, version = lineage.learnt_from(images, models)
    # Training screens unread images against those that are held out, so only a later one needs them read.
    if version and not np.isin(ids, Images(images.store, version).ids("split IN ('val', 'test')")).all():
        read_unread(images.store, np.flatnonzero(seen), reporter)
    hashes = images.by_id.take(ids, ["hash"])["hash"].combine_chunks()
    return _among(Images(images.store), seen, hashes, "NOT selectable")


def contents_trained_on(images: Images, models: list[Model], hashes: pa.Array, reporter: Reporter) -> NDArray[np.bool_]:
    seen, _ = lineage.learnt_from(images, models)
    read_unread(images.store, np.flatnonzero(seen), reporter)
    return _among(Images(images.store), seen, hashes, None)


def _among(images: Images, seen: NDArray[np.bool_], hashes: pa.Array, where: str | None) -> NDArray[np.bool_]:
    found = np.zeros(len(hashes), bool)
    for batch in images.table.to_batches(columns=["id", "hash"], filter=where):
        ids = batch["id"].to_numpy()
        used = batch["hash"].filter((ids < len(seen)) & seen.take(ids, mode="clip")).drop_null()
        found |= pc.is_in(hashes, used).to_numpy(zero_copy_only=False)
    return found
