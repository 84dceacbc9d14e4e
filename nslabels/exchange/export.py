"""`export`: an iteration, a manifest or a query, as a file that other tools read."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from nslabels import fs
from nslabels.errors import require
from nslabels.exchange.round_trip import Recorder
from nslabels.io import cells, table_writer
from nslabels.options.exchange import ExportOptions, Format
from nslabels.progress import Reporter
from nslabels.relations.definitions import RELATIONS
from nslabels.relations.sql import statement
from nslabels.selection.leaks import usable_rows
from nslabels.store import Store, manifests

_BY_SUFFIX: dict[str, Format] = {".parquet": "parquet", ".csv": "csv"}
_BATCH_ROWS = 100_000


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: str
    format: Format
    rows: int
    notes: list[str]


def export(options: ExportOptions) -> Exported:
    """Write rows to a file. It appears whole or not at all."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    path = fs.output_path(options.out, store.path)
    chosen = options.format or _BY_SUFFIX.get(path.suffix.lower())
    require(chosen, f"End {options.out} in .parquet or .csv, or give --format parquet, csv or hf.")
    assert chosen is not None
    require(not path.is_dir(), f"The folder {options.out} exists. Remove it, or choose another path.")
    require(options.overwrite or not path.exists(), f"{options.out} exists. Pass --overwrite, or choose another path.")

    what = str(options.what) if isinstance(options.what, int) else os.fspath(options.what)
    is_manifest = what.rstrip("/").endswith(".lance") or os.path.isdir(os.path.join(what, "_versions"))
    manifest = what if is_manifest else None
    with tempfile.TemporaryDirectory(prefix=".nslabels-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        if chosen == "hf":
            require(manifest, "Only a manifest can be exported as a dataset. Give its path, such as manifest.lance.")
            from nslabels.exchange.dataset_export import write_dataset  # slow to import

            rows = write_dataset(store, manifests.identify(store, what), draft, reporter)
        else:
            with statement(store, _query(store, what, manifest, reporter), manifest) as relation:
                result = relation.to_arrow_reader(_BATCH_ROWS)
                recorder = Recorder(result.schema.names)
                rows = _write(pa.RecordBatchReader.from_batches(result.schema, recorder.watch(result)), draft, chosen)
            recorder.save(store, path)
        draft.replace(path)
    return Exported(path=str(path), format=chosen, rows=rows, notes=reporter.notes)


def _write(rows: pa.RecordBatchReader, file: Path, format: Format) -> int:
    if format == "parquet":
        with file.open("wb") as binary:
            return table_writer.write_parquet(rows, binary)
    # Without the byte-order mark, Excel garbles accents and CJK.
    with file.open("w", encoding="utf-8-sig", newline="") as text:
        return table_writer.write_csv(rows, text, cells.RISKS)


def _query(store: Store, what: str, manifest: str | None, reporter: Reporter) -> str:
    """Return the SQL for `what`. A manifest that would leak held-out images is refused."""
    if manifest:
        usable_rows(store, manifests.identify(store, manifest), ["id"], reporter)
        return "FROM manifest ORDER BY id"
    if what.isdecimal():
        return f"FROM labels WHERE iteration = {store.iteration(int(what)).number} ORDER BY id"
    return f"FROM {what}" if what.lower() in RELATIONS else what
