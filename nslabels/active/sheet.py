"""The CSV file that `pick` and `audit` write, which a person fills in and gives to `correct`."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.exchange.correct import correct
from nslabels.exchange.output import staged, write_table
from nslabels.exchange.round_trip import Recorder
from nslabels.options.base import Location
from nslabels.options.decisions import CorrectOptions
from nslabels.store import Store


class Sheet:
    """This is where the rows will go, if anywhere. Making it refuses a bad place before any work is done."""

    def __init__(self, store: Store, out: Location | None, columns: list[str], *, overwrite: bool) -> None:
        self._store = store
        self._columns = columns
        self._overwrite = overwrite
        self._path = None if out is None else fs.output_path(out, store.path)
        if self._path:
            require(self._path.suffix.lower() == ".csv", f"End {out} in .csv.")
            self._require_free(self._path)

    def write(self, rows: pa.Table) -> str | None:
        if self._path is None:
            return None
        self._require_free(self._path)
        recorder = Recorder(rows.column_names)
        with staged(self._path, folder=False, overwrite=True) as draft:
            write_table(pa.RecordBatchReader.from_batches(rows.schema, recorder.watch(rows.to_batches())), draft, "csv")
        recorder.save(self._store, self._path)
        return str(self._path)

    def _require_free(self, path: Path) -> None:
        require(not path.is_dir(), f"{path} is a folder. Choose another path.")
        require(
            self._overwrite or not path.exists() or self._is_spent(path),
            f"{path} exists, and may hold work that the store lacks. Record it with `nslabels correct`, pass "
            "--overwrite, or choose another path.",
        )

    def _is_spent(self, path: Path) -> bool:
        """Return whether a file is an earlier sheet of this kind, and the store has all that was filled in."""
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(1000).rstrip().replace('"', "").split(",") != self._columns:
                return False
            if not file.read(1):
                return True
        with suppress(NslabelsError):
            left = correct(CorrectOptions(path, dry_run=True, store=self._store.path))
            return not (left.labeled or left.rejected or left.withdrawn or left.cleared)
        return False
