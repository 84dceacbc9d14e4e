"""Whole-process time and peak memory of the commands on large inputs. Linux only."""

import io
import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import typer
from PIL import Image

import nslabels
from benchmarks.common import empty_folder, link, photos_in

app = typer.Typer(add_completion=False)
# A child's peak would otherwise start from ours, which includes the inputs that we have just made.
_RELAY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(*words: object) -> None:
    line = [sys.executable, "-c", _RELAY, sys.executable, "-m", "nslabels", *map(str, words)]
    started = time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, gigabytes = time.perf_counter() - started, int(done.stdout) * 1024 / 1e9
    print(f"{' '.join(map(str, words))}: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)


def write_predictions(name: str, paths: pa.Array, label_ids: np.ndarray, seed: int) -> None:
    conf = np.random.default_rng(seed).beta(4, 1.5, len(paths)).astype(np.float32)
    labels = pa.array([f"class {number}" for number in range(label_ids.max() + 1)]).take(label_ids)
    pyarrow.parquet.write_table(pa.table({"path": paths, "label": labels, "conf": conf}), name)


@app.command()
def files(count: int = 1_000_000) -> None:
    """`add` on distinct 32 px JPEGs, at a tenth of the count and at all of it; then a DataLoader over them."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(buffer, "JPEG")
    start, rest = buffer.getvalue()[:2], buffer.getvalue()[2:]
    with empty_folder():
        paths = [f"pool/{number * 10 // count}/{number // 1000}/{number}.jpg" for number in range(count)]
        for number, path in enumerate(paths):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            Path(path).write_bytes(start + b"\xff\xfe\0\x06" + number.to_bytes(4) + rest)  # a comment sets it apart
        measure("add", "pool/0", "--store", "tenth.db")
        measure("add", "pool")
        measure("add", "pool")
        write_predictions("p.parquet", pa.array(paths), np.arange(count) % 10, 0)
        del paths
        nslabels.import_("p.parquet")
        nslabels.query(balance=count // 5)
        _load()


def _load() -> None:
    from torch.utils.data import DataLoader, RandomSampler

    data = nslabels.ManifestDataset(img_size=32)
    # Drawing with replacement keeps the sampler's own list of indices out of the measurement.
    batches = iter(DataLoader(data, 100, sampler=RandomSampler(data, replacement=True), num_workers=2))
    workers = [worker.pid for worker in batches._workers]  # type: ignore[attr-defined]
    for done in (10_000, 50_000, 90_000):
        for _ in islice(batches, 100 if done == 10_000 else 400):
            pass
        lines = [line for pid in workers for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        private = sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) / 1000
        print(f"DataLoader over {len(data):,} samples: workers hold {private:.0f} MB after {done:,}", flush=True)


@app.command()
def rows(photos: Path, count: int = 10_000_000, classes: int = 1000, keep: Path | None = None) -> None:
    """Two imported iterations over real photos, each reached by many paths; then selection and the views."""
    found, rng = photos_in(photos)[:1000], np.random.default_rng(0)
    with empty_folder(keep):
        link(found, Path("photos"))
        Path("pool").mkdir()
        for number in range(count // len(found)):
            Path("pool", str(number)).symlink_to("../photos")
        folders, names = np.divmod(np.arange(count // len(found) * len(found)), len(found))
        parts = pa.array(folders).cast(pa.string()), pa.array(sorted(os.listdir("photos"))).take(names)
        paths = pc.binary_join_element_wise("pool", *parts, "/")
        first = rng.integers(0, classes, len(paths))
        write_predictions("1.parquet", paths, first, 1)
        write_predictions("2.parquet", paths, np.where(rng.random(len(paths)) < 0.1, (first + 1) % classes, first), 2)
        measure("import", "1.parquet", "--add-missing")
        measure("import", "2.parquet")
        measure("status")
        measure("query", "conf > 0.3", "--balance", 130_000)
        measure("query", "conf > 0.3", "--dry-run")
        measure("drift", 1, 2)
        measure("show", "flips > 0")
        measure("export", "manifest.lance", "out.parquet")
        measure("report")
        print(f"report.html: {Path('report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    app()
