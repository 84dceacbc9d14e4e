"""`export`: a model, or the rows or images of an iteration, a manifest or a query, as files that other tools read."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from nslabels import fs
from nslabels.errors import require
from nslabels.exchange import image_export
from nslabels.exchange.output import staged, write_table
from nslabels.exchange.round_trip import Recorder
from nslabels.notebook import NotebookDisplay
from nslabels.options.exchange import ExportOptions, Format
from nslabels.options.selection import SqlOptions
from nslabels.progress import Reporter
from nslabels.relations.definitions import RELATIONS
from nslabels.relations.sql import stream, whole
from nslabels.selection.leaks import require_usable
from nslabels.store import Store, location_of, manifests
from nslabels.store.records import Iteration, Manifest, Model
from nslabels.thresholds import Threshold

_BATCH_ROWS = 100_000


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: str
    format: Format
    rows: int
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Int8:
    """What quantising did, against the same file in fp32."""

    layers: float  # the share that compute in 8 bits; the others only store their weights so
    confident: int  # of the images that were checked
    changed: int  # of their labels
    val_images: int
    val_accuracy: float | None
    fp32_val_accuracy: float | None
    fp32_bytes: int
    fp32_latency_ms: float


@dataclass(frozen=True, kw_only=True)
class ExportedModel(NotebookDisplay):
    path: str
    format: str = "onnx"
    model: str
    classes: int
    bytes: int
    images: int  # that the file was checked on
    agreement: float  # the share of them that get the stored model's label
    total_variation: float  # the mean, between the two sets of probabilities
    latency_ms: float  # the median for one image on one thread, with resizing and without decoding
    int8: Int8 | None
    threshold: Threshold | None
    usage: str  # five lines of Python
    notes: list[str]


def export(options: ExportOptions) -> Exported | ExportedModel:
    """Write a file or a folder. It appears whole or not at all."""
    chosen = options.chosen_format
    path = fs.output_path(options.destination, location_of(options.store))
    what = str(options.what) if isinstance(options.what, int) else os.fspath(options.what)
    with staged(path, folder=chosen in ("hf", "folders", "webdataset"), overwrite=options.overwrite) as draft:
        if chosen == "onnx":
            from nslabels.vision.onnx_export import export_model  # which needs torch

            return export_model(options, None if options.out is None else what, path, draft)
        reporter = Reporter(options.progress)
        rows = _write(options, what, path, draft, reporter)
    return Exported(path=str(path), format=chosen, rows=rows, notes=reporter.notes)


def _write(options: ExportOptions, what: str, path: Path, draft: Path, reporter: Reporter) -> int:
    """Write a selection to `draft`, which is to become `path`, and return its number of rows."""
    store = Store.open(options.store)
    chosen = options.chosen_format
    is_selection = what.isdecimal() or what.lower() in RELATIONS
    require(is_selection or not store.catalog.find(Model, what), f"{what} is a model. Export it as FILE.onnx.")
    is_manifest = what.rstrip("/").endswith(".lance") or os.path.isdir(os.path.join(what, "_versions"))
    manifest = what if is_manifest else None
    if chosen == "hf":
        require(manifest, "Only a manifest can be exported as a dataset. Give its path, such as manifest.lance.")
        from nslabels.exchange.dataset_export import write_dataset  # slow to import

        return write_dataset(store, manifests.identify(store, what), draft, reporter)

    source: Iteration | Manifest | None = None
    query = f"FROM {what}" if what.lower() in RELATIONS else what
    if manifest:
        source = manifests.identify(store, manifest)
        require_usable(store, source, reporter)
        query = "FROM manifest"
    elif what.isdecimal():
        source = store.iteration(int(what))
        query = f"FROM labels WHERE iteration = {source.number}"
    if chosen in ("folders", "webdataset"):
        selected = image_export.selected(store, query, manifest, reporter, own_labels=query == what)
        if chosen == "folders":
            return image_export.write_folders(store, selected, draft, reporter, copy=options.copy)
        record = source if isinstance(source, Manifest) else None
        return image_export.write_shards(store, selected, draft, reporter, record)

    with whole(store, source) if source else stream(SqlOptions(query, store=store.path), _BATCH_ROWS) as result:
        recorder = Recorder(result.schema.names)
        rows = write_table(pa.RecordBatchReader.from_batches(result.schema, recorder.watch(result)), draft, chosen)
    recorder.save(store, path)
    return rows
