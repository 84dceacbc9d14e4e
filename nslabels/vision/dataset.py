"""A torch Dataset over a manifest, for your own training loop."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import Dataset

from nslabels.errors import require
from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.options.base import Location
from nslabels.options.selection import DEFAULT_MANIFEST
from nslabels.options.training import SMOOTHING
from nslabels.progress import Reporter
from nslabels.selection.leaks import usable_rows
from nslabels.store import Store, failures, manifests
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader, fetch
from nslabels.store.targets import Targets
from nslabels.vision.preprocessing import Preprocessing

_BLOCK_VALUES = 1 << 18
_BLOCK_ROWS = {True: 1024, False: 16_384}  # by whether the store keeps any image's bytes


class ManifestDataset(Dataset[tuple[Any, torch.Tensor, torch.Tensor]]):
    """Each item is (image, soft target of shape (classes,), weight). An image comes up once for each repeat.

    Lance hangs in a forked process, so what items need is first copied to a temporary file, which every worker of a
    `DataLoader` maps into memory. That includes the bytes of images that the store keeps.

    Args:
        manifest: What `query` wrote.
        transform: Turns the RGB PIL image into what your model takes. Without one, an image is a uint8 tensor of
            shape (3, img_size, img_size), resized and cropped at its centre.
        img_size: That size. Default: the teacher's height and width, else 224.
        hard: Give the teacher's top class instead of its probabilities.
        temperature: Raises the teacher's probabilities to 1 / temperature.
        smoothing: Label smoothing, for hard and human labels.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
    """

    def __init__(
        self,
        manifest: Location = DEFAULT_MANIFEST,
        transform: Callable[[Image.Image], Any] | None = None,
        *,
        img_size: int | None = None,
        hard: bool = False,
        temperature: float = 1.0,
        smoothing: float = SMOOTHING,
        store: Location | None = None,
    ) -> None:
        require(temperature > 0, f"The temperature must be above 0, not {temperature}.")
        opened = Store.open(store)
        record = manifests.identify(opened, manifest)
        rows = usable_rows(opened, record, ["id", "repeats", "weight"], Reporter())
        targets = Targets(opened, record, hard=hard, temperature=temperature, smoothing=smoothing)
        images = Images(opened)
        iteration = opened.iteration(record.iteration)
        files = ImageReader(images)
        self.classes = targets.classes
        self.transform = transform
        self._rule = targets.rule
        self._whites = files.whites
        _, height, width = iteration.preprocessing.get("input_size", (3, 224, 224))
        size = (3, img_size or height, img_size or width)
        self._preprocessing = Preprocessing(
            input_size=size, interpolation="bicubic", mean=(0,), std=(1,), crop_pct=1, crop_mode="center"
        )

        folder = tempfile.mkdtemp(prefix="nslabels-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self._path = Path(folder, "rows.arrow")
        self._file: Any = None
        keeps_bytes = images.table.count_rows("blobs IS NOT NULL") > 0
        block = max(1, min(_BLOCK_ROWS[keeps_bytes], _BLOCK_VALUES // iteration.top_k))
        self._block_ends = self._write_rows(rows, block, files, targets)

    def __len__(self) -> int:
        return int(self._block_ends[-1])

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor, torch.Tensor]:
        index = range(len(self))[index]
        if self._file is None:
            self._file = pa.ipc.open_file(pa.memory_map(str(self._path)))
        block = self._file.get_batch(int(np.searchsorted(self._block_ends, index, side="right")))
        row = block.slice(int(np.searchsorted(block["end"].to_numpy(), index, side="right")), 1)
        target = torch.from_numpy(self._rule.targets(row)[0])
        return self._image(row.to_pylist()[0]), target, torch.tensor(row["weight"][0].as_py())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}

    def _image(self, row: dict[str, Any]) -> Any:
        file = fetch(row, self._whites)
        if isinstance(file, Failure):
            raise failures.lost([file])
        try:
            image = decode.decode(file.data, file.whites)
        except BadImage as error:
            raise failures.lost([Failure(file.path, str(error))]) from None
        if self.transform:
            return self.transform(image)
        return self._preprocessing.crop_one(image)

    def _write_rows(self, rows: pa.Table, block: int, files: ImageReader, targets: Targets) -> np.ndarray:
        """Write the file, and return how many items there are up to the end of each block."""
        ends = [0]
        writer = None
        for some in rows.to_batches(block):
            ids = some["id"].to_numpy()
            located = files.locate(ids)
            labels = targets.labels(ids)
            end = ends[-1] + some["repeats"].to_numpy().cumsum()
            columns = [*located.columns, *labels.columns, some["weight"], end]
            table = pa.table(columns, names=[*located.column_names, *labels.column_names, "weight", "end"])
            writer = writer or pa.ipc.new_file(self._path, table.schema)
            writer.write_table(table.combine_chunks())
            ends.append(end[-1])
        assert writer is not None  # a manifest is never empty
        writer.close()
        return np.array(ends[1:])


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave it for the others
        shutil.rmtree(folder, ignore_errors=True)
