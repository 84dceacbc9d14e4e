"""`--keep-crops`: decoding images once, for every later pass of a model that sees them the same way."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import torch

from nslabels.progress import Reporter
from nslabels.store import crops, tables
from nslabels.store.files import Files
from nslabels.store.images import TO_LABEL, Images
from nslabels.threads import grouped
from nslabels.vision.loading import Loader, in_parallel
from nslabels.vision.preprocessing import Preprocessing

_BATCH_BYTES, _COMMIT_BYTES = 16 << 20, 512 << 20


def keep_crops(images: Images, view: Preprocessing, device: torch.device, reporter: Reporter) -> None:
    """Store the pool's and val's crops that are missing. A file that can't be read is left for labelling to report."""
    uri, ids, size = crops.uri(images.store, view.geometry), images.ids(TO_LABEL), 3 * view.size[0] * view.size[1]
    if (stored := tables.find(uri)) is not None:
        ids = ids[tables.ById(stored).positions(ids) < 0]
    if not len(ids):
        return
    reporter.note(f"Keeping {len(ids):,} crops, {len(ids) * size / 1e9:,.2f} GB. `nslabels gc --crops` removes them.")
    loader, step, done = Loader(Files(images), view, device), max(1, min(256, _BATCH_BYTES // size)), 0

    def cropped(start: int) -> pa.RecordBatch:
        batch = loader.load(ids[start : start + step])
        pixels = batch.usable_pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        buffers = [None, pa.py_buffer(np.arange(len(pixels) + 1) * size), pa.py_buffer(pixels)]
        rgb = pa.Array.from_buffers(pa.large_binary(), len(pixels), buffers)
        return pa.record_batch([batch.ids[batch.usable], rgb], schema=crops.SCHEMA)

    def counted(batch: pa.RecordBatch) -> int:
        nonlocal done
        done = min(done + step, len(ids))
        reporter.advance("Cropping", done, len(ids))
        return len(batch) * size

    with closing(in_parallel(cropped, range(0, len(ids), step))) as batches:
        for rows in filter(len, map(pa.Table.from_batches, grouped(batches, counted, _COMMIT_BYTES))):
            crops.append(uri, rows)
