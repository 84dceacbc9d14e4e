"""Made-up pools and stores of any size. Stores are written through their tables, since `add` would take hours."""

import io
import os
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from PIL import Image

from benchmarks.common import link
from nslabels.progress import Reporter
from nslabels.sources.roots import settle_root
from nslabels.store import Store, tables
from nslabels.store.images import Images
from nslabels.store.labels import LabelWriter, SoftLabels, plan_iteration
from nslabels.store.revision import Revision, revise

_IN_FOLDER = 1000
_COPY_EVERY = 1000  # so that a selection has something to leave out


def write_photos(photos: list[Path], count: int, kind: str, folder: Path = Path("pool")) -> None:
    """Files with distinct bytes, from `photos` in turn. `kind` is JPEG or PNG, after `32 px` or `12-megapixel`."""
    size = {"32": (32, 32), "12-megapixel": (4000, 3000)}.get(kind.split()[0])
    format = kind.split()[-1]

    def encoded(photo: Path) -> bytes:
        if kind == "JPEG":
            return photo.read_bytes()
        image, buffer = Image.open(photo).convert("RGB"), io.BytesIO()
        if size and size > image.size:  # tiles keep a camera's detail, and so its file size
            image = Image.fromarray(np.pad(np.asarray(image), [(0, size[1]), (0, size[0]), (0, 0)], "wrap")).crop(
                (0, 0, *size)
            )
        image.resize(size or image.size).save(buffer, format, quality=90, compress_level=3)
        return buffer.getvalue()

    folder.mkdir()
    originals = list(map(encoded, photos[: min(count, 16 if kind.startswith("12") else 1000)]))
    for number, data in zip(range(count), cycle(originals)):
        mark = number.to_bytes(4)
        marked = data[:2] + b"\xff\xfe\0\x06" + mark + data[2:] if format == "JPEG" else data + mark
        (folder / f"{number:07}.{format.lower()}").write_bytes(marked)


def class_names(count: int) -> list[str]:
    return [f"class {number}" for number in range(count)]


def blocks(count: int) -> Iterator[tables.Ids]:
    for start in range(0, count, tables.FRAGMENT_ROWS):
        yield np.arange(start, min(count, start + tables.FRAGMENT_ROWS))


def paths(ids: tables.Ids) -> pa.Array:
    """Below `pool/`."""
    names = pa.array([f"{number:07}.jpg" for number in range(_IN_FOLDER)])
    return pc.binary_join_element_wise(pa.array(ids // _IN_FOLDER).cast(pa.string()), names.take(ids % _IN_FOLDER), "/")


def link_pool(photos: list[Path], count: int) -> None:
    """Make the `paths` of `count` images lead to real photos."""
    link(islice(cycle(photos), _IN_FOLDER), Path("photos"), ".jpg")
    os.makedirs("pool", exist_ok=True)
    for number in range(-(-count // _IN_FOLDER)):
        os.symlink("../photos", f"pool/{number}")


def add_pool(count: int) -> None:
    """Unread images, as `import --add-missing` leaves them, with a column `site`."""
    store = Store()
    os.makedirs("pool", exist_ok=True)
    root = settle_root(store, os.path.abspath("pool"), True, Reporter())
    sites = pa.array(list("ABCDE"))

    def rows(ids: tables.Ids, _: Images) -> Revision:
        copy = ids % _COPY_EVERY == 1
        columns = {"id": ids, "root": pa.repeat(pa.scalar(root.number, pa.int32()), len(ids)), "path": paths(ids)}
        columns |= dict.fromkeys(["split", "_source_split"], pa.repeat("unlabeled", len(ids)))
        columns |= {"selectable": ~copy, "excluded": pc.if_else(copy, "copy", None)}
        return Revision(rows=pa.table(columns | {"site": sites.take(ids // 777 % len(sites))}), derived=True)

    for ids in blocks(count):
        revise(store, partial(rows, ids))


def selectable(ids: tables.Ids) -> np.ndarray:
    return np.asarray(ids % _COPY_EVERY != 1)


def predictions(ids: tables.Ids, classes: int, seed: int, tied: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Label ids and confidences. The classes are uneven, and `seed` changes a tenth of the labels."""
    rng = np.random.default_rng([seed, ids[0]])
    usual = (np.random.default_rng(ids[0]).random(len(ids), np.float32) * 0.9999) ** 1.5 * classes
    label_ids = (usual.astype(np.int32) + (rng.random(len(ids), np.float32) < 0.1) * np.int32(seed)) % classes
    conf = np.sqrt(rng.random(len(ids), np.float32))
    return label_ids, np.where(rng.random(len(ids), np.float32) < 0.99, np.float32(1), conf) if tied else conf


def write_predictions(file: str, count: int, classes: int) -> None:
    """A Parquet file for `import`, with `path`, `label` and `conf`."""
    names = pa.array(class_names(classes))
    schema = pa.schema({"path": pa.string(), "label": pa.string(), "conf": pa.float32()})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for ids in blocks(count):
            label_ids, conf = predictions(ids, classes, 1)
            whole = pc.binary_join_element_wise("pool", paths(ids), "/")
            writer.write_table(pa.table([whole, names.take(label_ids), conf], schema=schema))


def add_iteration(classes: int, seed: int, top_k: int = 1, tied: bool = False) -> None:
    store, names = Store(), class_names(classes)
    images = Images(store)
    writer = LabelWriter(store, plan_iteration(images, names, teacher=f"teacher {seed}", top_k=top_k), names)
    for ids in blocks(images.count):
        label_ids, conf = predictions(ids, classes, seed, tied)
        top_ids = (label_ids[:, None] + np.arange(top_k, dtype=np.int32)) % classes
        rest = np.minimum(conf, 1 - conf)[:, None] * np.float32(0.5) ** np.arange(1, top_k, dtype=np.float32)
        # Constant columns keep the store small. No timed command reads these two.
        writer.add(SoftLabels(ids, top_ids, np.hstack([conf[:, None], rest]), *np.zeros((2, len(ids)), np.float32)))
        if writer.due:
            writer.commit()
    writer.finish()
