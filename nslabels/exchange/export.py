"""`export`: an iteration, a manifest or a query, as a file that other tools read."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nslabels.errors import require
from nslabels.fs import Location
from nslabels.io import cells, table_writer
from nslabels.progress import Callback, Reporter
from nslabels.relations.sql import RELATIONS, statement
from nslabels.selection.leaks import refuse_stale
from nslabels.store import Store, manifests, tables

Format = Literal["parquet", "csv", "hf"]
_BY_SUFFIX: dict[str, Format] = {".parquet": "parquet", ".csv": "csv"}
_BATCH_ROWS = 100_000


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: str
    format: Format
    rows: int
    notes: list[str]


def export(
    what: Location | int,
    out: Location,
    *,
    format: Format | None = None,
    overwrite: bool = False,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Exported:
    """Write rows to a file. It appears whole or not at all.

    Args:
        what: An iteration's number, a manifest's path, a relation's name such as `latest`, or a SELECT statement.
        out: Where to write.
        format: `parquet`, `csv`, or `hf`: a manifest with its images and targets, as a folder for
            `datasets.load_from_disk`. Default: by the suffix of `out`.
        overwrite: Replace a file that is there.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    opened, reporter, path = Store.open(store), Reporter(progress), Path(out).expanduser().resolve()
    chosen = format or _BY_SUFFIX.get(path.suffix.lower())
    require(chosen in ("parquet", "csv", "hf"), f"End {out} in .parquet or .csv, or give --format parquet, csv or hf.")
    assert chosen is not None
    require(not opened.holds(path), f"{out} is inside the store. Choose another path.")
    require(path.parent.is_dir(), f"The folder {path.parent} does not exist. Make it, or choose another path.")
    require(not path.is_dir(), f"The folder {out} exists. Remove it, or choose another path.")
    require(overwrite or not path.exists(), f"{out} exists. Pass --overwrite, or choose another path.")

    text = str(what) if isinstance(what, int) else os.fspath(what)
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
