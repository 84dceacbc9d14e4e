"""A selection of images with their labels, as other trainers read them: class folders or WebDataset shards."""

import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import counted, listing, require
from nslabels.exchange.output import ClassFolders, portable, write_table
from nslabels.io import cells
from nslabels.io.table_writer import plain
from nslabels.progress import Reporter
from nslabels.relations.sql import statement
from nslabels.sources import near_copies
from nslabels.store import Store, failures
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, HELD_OUT, RETIRED, Images
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Manifest
from nslabels.store.targets import Targets
from nslabels.threads import cores, grouped, map_ahead

Row = dict[str, Any]

_DETAILS = ("conf", "repeats", "weight")  # are kept if the selection has them
_BATCH = 64
_SHARD_IMAGES = 10_000
_SHARD_BYTES = 500 << 20


def selected(store: Store, query: str, manifest: str | None, reporter: Reporter, *, own_labels: bool) -> pa.Table:
    """Return `id`, `label` and any details of the images that a query gives, less those unfit to train on.

    A person's label replaces the query's, unless the query may have made its `own_labels`.
    """
    with statement(store, query, manifest) as relation:
        key = next((name for name in ("id", "path") if name in relation.columns), None)
        require(
            key and "label" in relation.columns,
            f"To export images, the rows need `label`, and `id` or `path`. They have: {listing(relation.columns)}. "
            "In a SELECT, write `true_label AS label`.",
        )
        names = [key, "label", *(name for name in _DETAILS if name in relation.columns)]
        rows = relation.select(", ".join(f'"{name}"' for name in names)).to_arrow_table()
    images = Images(store)
    ids = _ids(images, rows.column(0), by_path=key == "path")
    rows = rows.set_column(0, "id", ids).set_column(1, "label", cells.text(rows["label"])).sort_by("id")
    repeated = len(rows) - len(ids.unique())
    require(not repeated, f"{counted(repeated, 'row', 'repeat')} an image. Select each once, as from one iteration.")

    known = images.by_id.take(rows["id"].to_numpy(), ["split", "excluded", "human_label"])
    human = store.class_changes.aliased(known["human_label"])
    if not own_labels:
        rows = rows.set_column(1, "label", pc.coalesce(human, rows["label"]))
        if "conf" in names:
            rows = rows.set_column(2, "conf", pc.if_else(human.is_valid(), pa.scalar(1, pa.float32()), rows["conf"]))
    elif differing := pc.sum(pc.not_equal(human, rows["label"])).as_py():
        reporter.note(f"{counted(differing, 'image', 'get')} the query's label, though a person gave them another.")
    rows = rows.filter(_fit_to_use(images, rows, known, reporter))
    require(len(rows), "The selection has no labelled image to export.")
    return rows


def _ids(images: Images, column: pa.ChunkedArray, *, by_path: bool) -> pa.ChunkedArray:
    if by_path:
        current = images.read(["root", "path"], f"split <> '{GONE}'")
        ids = current["id"].take(pc.index_in(cells.text(column), images.full_paths(current)))
    else:
        require(pa.types.is_integer(column.type), f"The column `id` must hold images' ids, not {column.type}.")
        ids = pc.if_else(pc.and_(pc.greater_equal(column, 0), pc.less(column, images.count)), column, None)
    strangers = column.filter(ids.is_null())
    require(not len(strangers), f"Some rows are no image of the store's: {listing(strangers[:3].to_pylist())}.")
    return ids.cast(pa.int64())


def _fit_to_use(images: Images, rows: pa.Table, known: pa.Table, reporter: Reporter) -> np.ndarray:
    """Return which rows to export. Held-out images go out only by themselves, so that none gets into training."""
    ids = rows["id"].to_numpy()
    held_out = pc.is_in(known["split"], pa.array(HELD_OUT)).to_numpy()
    excluded = pc.or_(known["excluded"].is_valid(), pc.is_in(known["split"], pa.array([GONE, RETIRED]))).to_numpy()
    if not held_out.all():
        excluded = excluded | np.isin(ids, list(near_copies.unrecorded(images, ids, reporter)))
    reasons = {
        "they are val or test images. Select those by themselves to export them": held_out & ~held_out.all(),
        "they are rejected, retired, gone, copies, or tied to a held-out image": excluded,
        "they have no label": rows["label"].is_null().to_numpy(),
    }
    kept = np.ones(len(ids), bool)
    for reason, applies in reasons.items():
        if left_out := (kept & applies).sum():
            reporter.note(f"{counted(left_out, 'image', 'are')} left out, because {reason}.")
        kept &= ~applies
    return kept


def write_folders(store: Store, rows: pa.Table, root: Path, reporter: Reporter, *, copy: bool) -> int:
    """Write one folder for each class, and a CSV file of the rows. Return how many images there are."""
    if "repeats" in rows.column_names and pc.any(pc.greater(rows["repeats"], 1)).as_py():
        reporter.note("Each image is in its folder once. predictions.csv has its `repeats`, which balance the classes.")
    folders = ClassFolders(root, copy=copy)
    schema = pa.schema([("path", pa.string()), *rows.schema, ("saved_as", pa.string())])

    def placed(row: Row, data: bytes) -> Row:
        is_file = not copy and os.path.isfile(row["path"])
        return row | {"saved_as": folders.add(row["label"], row["path"], None if is_file else data)}

    written = (placed(*each) for each in _read(store, rows, lambda file: file.data, reporter))
    batches = (pa.RecordBatch.from_pylist(some, schema) for some in grouped(written, lambda _: 1, _SHARD_IMAGES))
    return write_table(pa.RecordBatchReader.from_batches(schema, batches), root / "predictions.csv", "csv")


def write_shards(store: Store, rows: pa.Table, root: Path, reporter: Reporter, manifest: Manifest | None) -> int:
    """Write tar files of shuffled samples, and classes.txt. Return how many images there are."""
    targets = Targets(store, manifest) if manifest else None
    labels = set(rows["label"].unique().to_pylist())
    if targets and not labels <= set(targets.classes):  # classes have been merged since the manifest was made
        targets = None
    classes = targets.classes if targets else _classes(store, labels)
    require(all(name.splitlines() == [name] for name in classes), "A class's name can't hold a line break.")
    numbers = {name: number for number, name in enumerate(classes)}
    root.mkdir()
    (root / "classes.txt").write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")

    # A reader of shards shuffles only within its buffer, and ids often go class by class.
    shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
    done = 0
    for shard, samples in groupby(_read(store, shuffled, portable, reporter, targets), _ShardNumbers()):
        with tarfile.open(root / f"shard-{shard:06}.tar", "w") as tar:
            for row, image in samples:
                key = f"{done:09}"
                _add(tar, f"{key}.png" if image.startswith(b"\x89PNG") else f"{key}.jpg", image)
                _add(tar, f"{key}.cls", str(numbers[row["label"]]).encode())
                if targets:
                    buffer = io.BytesIO()
                    np.save(buffer, row.pop("target"))
                    _add(tar, f"{key}.npy", buffer.getvalue())
                _add(tar, f"{key}.json", json.dumps(plain(row)).encode())
                done += 1
    return done


def _classes(store: Store, labels: set[str]) -> list[str]:
    """Return the classes in an order that does not depend on the selection, so that train and val shards agree."""
    iterations = store.complete_iterations()
    for names in store.classes(iterations[-1].classes) if iterations else [], sorted(Images(store).class_counts()):
        if labels <= set(names):
            return list(dict.fromkeys(names))
    return sorted(labels)


class _ShardNumbers:
    """Gives each sample in turn the number of its shard."""

    def __init__(self) -> None:
        self._number = 0
        self._images = 0
        self._bytes = 0

    def __call__(self, sample: tuple[Row, bytes]) -> int:
        if self._images >= _SHARD_IMAGES or self._bytes >= _SHARD_BYTES:
            self._number += 1
            self._images = 0
            self._bytes = 0
        self._images += 1
        self._bytes += len(sample[1])
        return self._number


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def _read(
    store: Store,
    rows: pa.Table,
    convert: Callable[[File], bytes | Failure],
    reporter: Reporter,
    targets: Targets | None = None,
) -> Iterator[tuple[Row, bytes]]:
    """Yield each row, with its `path` and any `target`, and its image. Unusable files are left out, with a notice."""
    files = ImageReader(Images(store), training=True)

    def read(some: pa.RecordBatch) -> list[tuple[Row, bytes | Failure]]:
        ids = some["id"].to_numpy()
        found = files.read(ids)
        images = (file if isinstance(file, Failure) else convert(file) for file in found)
        described = ({"path": file.path} | row for file, row in zip(found, some.to_pylist(), strict=True))
        if targets:
            described = (row | {"target": target} for row, target in zip(described, targets(ids), strict=True))
        return list(zip(described, images, strict=True))

    failed = []
    done = 0
    for samples in map_ahead(read, rows.to_batches(_BATCH), min(cores(), 16)):
        for row, image in samples:
            if isinstance(image, Failure):
                failed.append(image)
            else:
                yield row, image
        done += len(samples)
        reporter.advance("Exporting", done, len(rows))
    if len(failed) == len(rows):
        raise failures.lost(failed)
    if failed:
        reporter.note(failures.describe(failed))
