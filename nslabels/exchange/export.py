"""`export`: an iteration, a manifest or a query, as a file that other tools read."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nslabels.errors import require
from nslabels.io import cells, table_writer
from nslabels.options.exchange import ExportOptions, Format
from nslabels.progress import Reporter
from nslabels.relations.sql import RELATIONS, statement
from nslabels.selection.leaks import refuse_stale
from nslabels.store import Store, manifests, tables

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
    opened, reporter, path = (
        Store.open(options.store),
        Reporter(options.progress),
        Path(options.out).expanduser().resolve(),
    )
    chosen = options.format or _BY_SUFFIX.get(path.suffix.lower())
    require(
        chosen in ("parquet", "csv", "hf"),
        f"End {options.out} in .parquet or .csv, or give --format parquet, csv or hf.",
    )
    assert chosen is not None
    require(not opened.holds(path), f"{options.out} is inside the store. Choose another path.")
    require(path.parent.is_dir(), f"The folder {path.parent} does not exist. Make it, or choose another path.")
    require(not path.is_dir(), f"The folder {options.out} exists. Remove it, or choose another path.")
    require(options.overwrite or not path.exists(), f"{options.out} exists. Pass --overwrite, or choose another path.")

    text = str(options.what) if isinstance(options.what, int) else os.fspath(options.what)
    manifest = text if text.rstrip("/").endswith(".lance") or os.path.isdir(os.path.join(text, "_versions")) else None
    with tempfile.TemporaryDirectory(prefix=".nslabels-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        if chosen == "hf":
            require(manifest, "Only a manifest can be exported as a dataset. Give its path, such as manifest.lance.")
            from nslabels.exchange.dataset_export import write_dataset  # slow to import

            rows = write_dataset(opened, manifests.identify(opened, text), draft, reporter)
        else:
            with statement(opened, _query(opened, text, manifest), manifest) as relation:
                reader = relation.to_arrow_reader(_BATCH_ROWS)
                if chosen == "parquet":
                    with draft.open("wb") as binary:
                        rows = table_writer.write_parquet(reader, binary)
                else:
                    # Without the byte-order mark, Excel garbles accents and CJK.
                    with draft.open("w", encoding="utf-8-sig", newline="") as file:
                        rows = table_writer.write_csv(reader, file, cells.RISKS)
        draft.replace(path)
    return Exported(path=str(path), format=chosen, rows=rows, notes=reporter.notes)


def _query(store: Store, what: str, manifest: str | None) -> str:
    if manifest:
        record = manifests.identify(store, manifest)
        refuse_stale(store, record, tables.ids(manifests.open_manifest(store, record)))
        return "FROM manifest ORDER BY id"
    if what.isdecimal():
        return f"FROM labels WHERE iteration = {store.iteration(int(what)).number} ORDER BY id"
    return f"FROM {what}" if what.lower() in RELATIONS else what
