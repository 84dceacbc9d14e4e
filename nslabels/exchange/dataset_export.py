"""A manifest as a Hugging Face dataset, with its images and soft targets."""

from pathlib import Path

import datasets
import pyarrow as pa

from nslabels.exchange.output import portable
from nslabels.progress import Reporter
from nslabels.selection.leaks import usable_rows
from nslabels.store import Store, failures, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader
from nslabels.store.records import Manifest
from nslabels.store.targets import Targets
from nslabels.threads import cores, map_ahead

_BATCH = 64
_COPIED = {"id": "int64", "conf": "float32", "repeats": "int64", "weight": "float32"}


def write_dataset(store: Store, manifest: Manifest, folder: Path, reporter: Reporter) -> int:
    """Write one row for each distinct image, and return their number."""
    rows = usable_rows(store, manifest, ["label", *_COPIED], reporter)
    files = ImageReader(Images(store))
    targets = Targets(store, manifest)
    # A manifest keeps the names that its classes had when it was made.
    changes = store.class_changes
    place = {name: number for number, name in enumerate(targets.classes)}
    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=targets.classes),
        target=datasets.List(datasets.Value("float32")),
        path=datasets.Value("string"),
        **{name: datasets.Value(kind) for name, kind in _COPIED.items()},
    )

    def convert(some: pa.RecordBatch) -> tuple[pa.Table, list[Failure]]:
        ids = some["id"].to_numpy()
        found = files.read(ids)
        images = [file if isinstance(file, Failure) else portable(file) for file in found]
        columns = {
            "image": [{"bytes": image if isinstance(image, bytes) else None, "path": None} for image in images],
            "label": [place.get(name, place.get(changes.aliases.get(name, ""))) for name in some["label"].to_pylist()],
            "target": tables.list_column(targets(ids)),
            "path": [file.path for file in found],
        }
        table = pa.table(columns | {name: some[name] for name in _COPIED}, schema=features.arrow_schema)
        failed = [image for image in images if isinstance(image, Failure)]
        return table.filter([isinstance(image, bytes) for image in images]), failed

    stream = folder.with_name("rows.arrow")
    failed: list[Failure] = []
    count = 0
    with pa.ipc.new_stream(stream, features.arrow_schema) as writer:
        for table, problems in map_ahead(convert, rows.to_batches(_BATCH), min(cores(), 16)):
            writer.write_table(table)
            failed += problems
            count += len(table)
            reporter.advance("Exporting", count + len(failed), len(rows))
    if not count:
        raise failures.lost(failed)
    if failed:
        reporter.note(failures.describe(failed))
    datasets.Dataset.from_file(str(stream)).save_to_disk(str(folder))
    return count
