"""Finding the image that each row of a table names."""

import os
from functools import cache
from pathlib import Path

import pyarrow as pa

from nslabels.errors import listing, require
from nslabels.io import paths
from nslabels.io.table_reader import LINE, Sheet
from nslabels.options.base import Location
from nslabels.store.connection import Connection
from nslabels.store.images import Images, prefixes


class Matcher:
    """Gathers a sheet's rows in DuckDB, which can spill, as a table `given` with `line`, `written` and `path`."""

    def __init__(self, db: Connection, images: Images, sheet: Sheet, root: Location | None) -> None:
        self._db, self._images, self._sheet, self._root = db, images, sheet, root
        self._base: str | None = None

    def add(self, rows: pa.Table, values: dict[str, object]) -> None:
        """Take a batch of the sheet, with further columns of `values`."""
        written, first = self._sheet.required_text(rows, self._sheet.key), self._base is None
        if self._base is None:
            self._base = base_in_store(self._db, self._images, written, self._sheet.path, self._root)
        columns = {"line": rows[LINE], "written": written, "path": paths.absolute(written, self._base)}
        self._db.register("_batch", pa.table(columns | values))
        self._db.execute("CREATE TABLE given AS FROM _batch" if first else "INSERT INTO given FROM _batch")

    def match(self) -> int:
        """Define `matched` (`given` with each image's `id` and `split`), and return how many rows have no image."""
        db = self._db
        # A dataset's rows are not files, so their paths match as they are written.
        db.execute("""
            UPDATE given SET path = written WHERE contains(written, '#') AND written IN (SELECT path FROM images);
            CREATE OR REPLACE VIEW matched AS
            SELECT g.*, i.id, i.split FROM given g LEFT JOIN images i ON g.path = i.path""")
        if (unknown := self._count_unknown()) and self._images.count:
            self._follow_links()
            self._match_accents()
            unknown = self._count_unknown()
        return unknown

    def refuse(self, query: str, mend: str) -> None:
        """Raise if `query` gives any (line, problem)."""
        problems = self._db.execute(f"SELECT *, count(*) OVER () FROM ({query}) ORDER BY 1 LIMIT 3").fetchall()
        if problems:
            raise self._sheet.error([problem[:2] for problem in problems], mend, problems[0][2])

    def refuse_unknown(self, mend: str) -> None:
        self.refuse("SELECT line, written || ' is not in the store' FROM matched WHERE id IS NULL", mend)

    def _count_unknown(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM matched WHERE id IS NULL").fetchall()[0][0])

    def _follow_links(self) -> None:
        """The store spells a source's folder without links, and a table may spell it with them."""
        unknown = "SELECT DISTINCT parse_dirpath(path) FROM matched WHERE id IS NULL"
        real = cache(os.path.realpath)
        linked = [
            folder for (folder,) in self._db.execute(unknown).fetchall() if folder[:1] == "/" and real(folder) != folder
        ]
        if linked:
            self._db.register("_links", pa.table({"folder": linked, "target": list(map(real, linked))}))
            self._db.execute("""
                UPDATE given SET path = target || '/' || parse_filename(path) FROM _links
                WHERE parse_dirpath(path) = folder AND line IN (SELECT line FROM matched WHERE id IS NULL)""")

    def _match_accents(self) -> None:
        """An accent may be one character in the table and two on disk."""
        self._db.execute("""
            UPDATE given SET path = i.path FROM (FROM images WHERE strlen(path) > length(path)) i
            WHERE strlen(given.path) > length(given.path) AND nfc_normalize(given.path) = nfc_normalize(i.path)
              AND line IN (SELECT line FROM matched WHERE id IS NULL)""")


def base_in_store(db: Connection, images: Images, written: pa.ChunkedArray, table: Path, root: Location | None) -> str:
    """The same, going by which images the store knows. Here paths may also start from a folder that was added."""
    usual = paths.candidate_bases(table, root)
    bases = list(dict.fromkeys(usual + ([] if root else [paths.unslashed(p) for p in prefixes(images.store)])))
    sample = paths.sample_paths(written)
    tries = [pa.table({"base": pa.repeat(base, len(sample)), "path": paths.absolute(sample, base)}) for base in bases]
    db.register("_tries", pa.concat_tables(tries))
    query = "SELECT base, list(DISTINCT id ORDER BY id) FROM images JOIN _tries USING (path) GROUP BY ALL"
    found = dict(db.execute(query).fetchall())
    if not found:
        return paths.base_on_disk(written, table, root)
    best = [base for base in bases if len(found.get(base, [])) == max(map(len, found.values()))]
    require(
        best[0] in usual or all(found[base] == found[best[0]] for base in best),
        f"The paths in {table} fit the images of more than one folder: {listing(best)}. Name theirs with --root.",
    )
    return best[0]
