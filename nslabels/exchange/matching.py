"""Finding the image that each row of a table names."""

import os
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Literal

import pyarrow as pa

from nslabels.errors import listing, require
from nslabels.io import paths
from nslabels.io.table_reader import LINE, TableReader
from nslabels.options.base import Location
from nslabels.store import tables
from nslabels.store.connection import Connection, define
from nslabels.store.images import GONE, SCHEMA, Images, prefixes, search_keys

_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_MAX_LOOKED_UP = 30_000  # spellings of paths: for more, one join with all the images is quicker


class Matcher:
    """This gathers a table's rows in DuckDB, which can spill, as `given` with `line`, `written` and `path`.

    It defines `every_image`, and `images` without those that have gone. Given `only` a few paths, those two hold just
    the images that they may name.
    """

    def __init__(
        self,
        db: Connection,
        images: Images,
        reader: TableReader,
        root: Location | None,
        only: pa.ChunkedArray | None = None,
    ) -> None:
        self._db = db
        self._images = images
        self._reader = reader
        self._root = root
        self._base: str | None = None
        self._narrowed = False
        if only is not None and images.count and images.has_log:
            bases = _bases(images, reader.path, root)
            self._narrowed = len(only) * len(bases) <= _MAX_LOOKED_UP
        self._define_images(_with_same_endings(images, only, bases) if self._narrowed else images.stored)

    def add(self, rows: pa.Table, values: dict[str, object]) -> None:
        """Take a batch of the table, with further columns of `values`."""
        written = self._reader.required_text(rows, self._reader.key)
        statement = "INSERT INTO given FROM _batch"
        if self._base is None:
            self._base = base_in_store(self._db, self._images, written, self._reader.path, self._root)
            statement = "CREATE TABLE given AS FROM _batch"
        columns = {"line": rows[LINE], "written": written, "path": paths.absolute(written, self._base)}
        self._db.register("_batch", pa.table(columns | values))
        self._db.execute(statement)

    def match(self) -> int:
        """Define `matched` (`given` with each image's `id` and `split`), and return how many rows have no image."""
        # A dataset's rows are not files, so their paths match as they are written.
        self._db.execute("""
            UPDATE given SET path = written
            WHERE contains(written, '#') AND written IN (SELECT path FROM every_image WHERE contains(path, '#'));
            CREATE OR REPLACE VIEW matched AS
            SELECT g.*, i.id, i.split FROM given g LEFT JOIN images i ON g.path = i.path""")
        unknown = self._count_unknown()
        if unknown and self._images.count:
            if self._narrowed:  # a name may be spelt in some other way on disk
                self._define_images(self._images.stored)
            self._follow_links()
            self._match_accents()
            unknown = self._count_unknown()
        return unknown

    def refuse(self, query: str, hint: str) -> None:
        """Raise if `query` gives any (line, problem)."""
        problems = self._db.execute(f"SELECT *, count(*) OVER () FROM ({query}) ORDER BY 1 LIMIT 3").fetchall()
        if problems:
            raise self._reader.error([problem[:2] for problem in problems], hint, problems[0][2])

    def refuse_unknown(self, hint: str, among: str = "true") -> None:
        self.refuse(f"SELECT line, written || ' is not in the store' FROM matched WHERE id IS NULL AND {among}", hint)

    def _define_images(self, rows: tables.Table | pa.Table | None) -> None:
        self._db.register("_stored", SCHEMA.empty_table() if rows is None else rows)
        roots = define(self._db, "roots", prefixes(self._images.store))
        self._db.execute(f"""
            CREATE OR REPLACE VIEW every_image AS SELECT id, {roots}[root] || path AS path, split, hash FROM _stored;
            CREATE OR REPLACE VIEW images AS FROM every_image WHERE split <> '{GONE}'""")

    def _count_unknown(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM matched WHERE id IS NULL").fetchall()[0][0])

    def _follow_links(self) -> None:
        """Resolve links in unmatched paths. The store spells a source's folder without them."""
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
        """Match paths whose accents are one character in the table and two on disk."""
        self._db.execute("""
            UPDATE given SET path = i.path FROM (FROM images WHERE strlen(path) > length(path)) i
            WHERE strlen(given.path) > length(given.path) AND nfc_normalize(given.path) = nfc_normalize(i.path)
              AND line IN (SELECT line FROM matched WHERE id IS NULL)""")


def _with_same_endings(images: Images, written: pa.ChunkedArray, bases: list[str]) -> pa.Table:
    """Return the images that these paths may name: those whose path below their root is the end of one."""
    spellings = written.unique().to_pylist()
    for base in bases:
        spellings += paths.absolute(written, base).to_pylist()
    endings: set[str] = set()
    for path in {*spellings, *(unicodedata.normalize(form, path) for path in spellings for form in _FORMS)}:
        endings.update(path[mark.end() :] for mark in re.finditer("^|[/#]", path))
    positions = tables.positions_of(images.table, {"_name_key": search_keys(pa.array(endings)).unique()})
    return tables.take(images.table, positions, ["id", "root", "path", "split", "hash"])


def _bases(images: Images, table: Path, root: Location | None) -> list[str]:
    """Return the folders that a table's relative paths may start from."""
    added = [] if root else map(paths.unslashed, prefixes(images.store))
    return list(dict.fromkeys([*paths.candidate_bases(table, root), *added]))


def base_in_store(db: Connection, images: Images, written: pa.ChunkedArray, table: Path, root: Location | None) -> str:
    """Return the folder that relative paths start from, going by the images in the store. It may be an added one."""
    usual = paths.candidate_bases(table, root)
    bases = _bases(images, table, root)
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
