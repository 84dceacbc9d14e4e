"""`query`, `drift`, `correct`, `import`, `export` and the start of `train`, on stores of the paper's size."""

import time
from pathlib import Path
from statistics import median

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import nslabels
from benchmarks.common import empty_folder, print_table
from benchmarks.speed import inputs, timing
from nslabels import fs

_CLASSES, _BALANCE = 1000, 130_000
_FLIPS = "SELECT label_a, label_b, count(*) FROM drift(1, 2) WHERE flipped GROUP BY ALL"


def show(work: str, timed: timing.Timing) -> None:
    print(f"{work}: {timed.seconds:.2f} s, {timed.gigabytes:.2f} GB", flush=True)


def _write_parquet(count: int, tied: bool) -> None:
    names = pa.array(inputs.class_names(_CLASSES))
    schema = pa.schema({"id": pa.int64(), "label": pa.dictionary(pa.int32(), pa.string()), "conf": pa.float32()})
    with pyarrow.parquet.ParquetWriter("labels.parquet", schema) as writer:
        for ids in inputs.blocks(count):
            label_ids, conf = inputs.predictions(ids, _CLASSES, 1, tied)
            rows = pa.table([ids, pa.DictionaryArray.from_arrays(label_ids, names), conf], schema=schema)
            writer.write_table(rows.filter(inputs.selectable(ids)))


def _require_same_rows(peer: str) -> None:
    ours = lance.dataset("manifest.lance").to_table(["id", "repeats"])
    theirs = pyarrow.parquet.read_table(f"{peer.lower()}.parquet", columns=["id", "repeats"])
    if not all(np.array_equal(ours[name], theirs[name]) for name in ours.column_names):
        raise SystemExit(f"{peer} has selected other rows.")


def query(_: list[Path], scale: float) -> None:
    count, table = round(50_000_000 * scale), []
    for tied in (False, True):
        with empty_folder():
            inputs.add_pool(count)
            inputs.add_iteration(_CLASSES, 1, tied=tied)
            _write_parquet(count, tied)
            for size in (round(_BALANCE * scale), round(_BALANCE * scale / 10))[: 1 if tied else 2]:
                inside = timing.function("ours.called", "query", "conf > 0.3", balance=size).result
                ours = timing.command("query", "conf > 0.3", "--balance", size)
                case = f"`--balance {size}`" + ", 99% tied at 1" * tied
                table.append(
                    [case, "nslabels", f"{ours.seconds:.1f}", "", f"{inside:.1f}", "", f"{ours.gigabytes:.1f}"]
                )
                for peer in ("pandas", "Polars"):
                    it = timing.function(f"frames.with_{peer.lower()}", size)
                    _require_same_rows(peer)
                    whole = [f"{it.seconds:.1f}", f"{it.seconds / ours.seconds:.1f}x"]
                    table.append(
                        ["", peer, *whole, f"{it.result:.1f}", f"{it.result / inside:.1f}x", f"{it.gigabytes:.1f}"]
                    )
    print(f"\nquery: {count:,} rows of {_CLASSES:,} classes")
    print_table(["Case", "Side", "Whole process, s", "Ratio", "Less imports, s", "Ratio", "GB"], table)


def drift(_: list[Path], scale: float) -> None:
    count = round(100_000_000 * scale)
    with empty_folder():
        inputs.add_pool(count)
        for seed in (1, 2):
            inputs.add_iteration(_CLASSES, seed)
        print(f"\nTwo iterations of {count:,} rows")
        show("drift 1 2", timing.command("drift", 1, 2))
        show("drift", timing.command("drift"))
        show(_FLIPS, timing.command("sql", _FLIPS))


def correct(photos: list[Path], scale: float) -> None:
    count = round(10_000_000 * scale)
    with empty_folder():
        inputs.link_pool(photos, 1)
        inputs.add_pool(count)
        inputs.add_iteration(_CLASSES, 1)
        runs = []
        for number in range(2, 8):
            row = {"path": [f"pool/0/{number:07}.jpg"], "label": [f"class {number}"]}
            before = np.array([time.perf_counter(), time.process_time(), _store_bytes()])
            nslabels.correct(row)
            runs.append(np.array([time.perf_counter(), time.process_time(), _store_bytes()]) - before)
        seconds, cpu, added = map(median, zip(*runs[1:], strict=True))  # the first imports the command
        print(f"\nOne correction in a store of {count:,} rows, from Python, the median of 5")
        print(f"{seconds:.2f} s, {cpu:.2f} s of CPU time, {added / 1000:.0f} KB added", flush=True)


def _store_bytes() -> int:
    return sum(item.size for item in fs.items(fs.resolve("nslabels.db")))


def exchange(_: list[Path], scale: float) -> None:
    count = round(100_000_000 * scale)
    with empty_folder():
        inputs.write_predictions("p.parquet", count, _CLASSES)
        print(f"\n{count:,} rows in and out")
        for words in (
            ["import", "p.parquet", "--add-missing"],
            ["import", "p.parquet"],
            ["export", 2, "iteration.parquet"],
            ["export", "SELECT path, label FROM latest", "select.parquet"],
        ):
            show(" ".join(map(str, words)), timing.command(*words))


def largest(photos: list[Path], scale: float) -> None:
    count, size = round(300_000_000 * scale), round(_BALANCE * scale)
    with empty_folder():
        inputs.link_pool(photos, count)
        inputs.add_pool(count)
        inputs.add_iteration(_CLASSES, 1)
        print(f"\nOne iteration of {count:,} rows")
        show(f"query --balance {size}", timing.command("query", "conf > 0.3", "--balance", size))
        (manifest,) = nslabels.status().manifests.to_pylist()
        timed = timing.function("ours.train", model="resnet18", img_size=224, batch_size=8, steps=2)
        first = next(when for when, done in timed.result if done) - timed.started
        print(f"train on {manifest['samples']:,} samples of {manifest['images']:,} images: first step at {first:.1f} s")
        show("that and one more step, to a saved model", timed)
