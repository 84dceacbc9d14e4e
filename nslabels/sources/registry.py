"""Reconciling a source's entries with what the store already knows of them."""

import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nslabels.errors import NslabelsError
from nslabels.pixels import Facts, Unusable, content_hash, examine
from nslabels.progress import Reporter
from nslabels.relations.session import Connection, define
from nslabels.relations.views import RESERVED
from nslabels.sources.entries import Entry, Source
from nslabels.sources.roots import raise_white, settle_root
from nslabels.store import Store, failures, tables
from nslabels.store.failures import Failure
from nslabels.store.files import BLOBS, read_file
from nslabels.store.images import RETIRED, Images, Split, prefix, prefixes
from nslabels.store.revision import EDIT, revise
from nslabels.threads import cores, map_ahead

# Each chunk is one commit, so a long `add` that is stopped keeps its work.
CHUNK_ENTRIES = 500_000
CHUNK_BYTES = 512 << 20
_TASK_ENTRIES = 128


class _Known(NamedTuple):
    id: int
    root: int
    split: str
    true_label: str | None
    hash: str
    file_size: int
    file_mtime: int


@dataclass(slots=True)
class _Content:
    hash: str
    size: int
    mtime: int
    facts: Facts


class Registry:
    """One run of `add`. `counts` tallies what became of the entries."""

    def __init__(self, store: Store, db: Connection, source: Source, split: Split | None, reporter: Reporter) -> None:
        self._store, self._db, self._source, self._split, self._reporter = store, db, source, split, reporter
        self._columns = _column_names(source.metadata.names)
        self._schema = _widened(Images(store).schema, source.metadata, self._columns)
        store.create()
        self._root = settle_root(store, source, reporter)
        self._prefix = prefix(store, self._root)
        self._failed_before = set(failures.read(store)["path"].to_pylist())
        self._seen = np.zeros(Images(store).count, bool)
        self._blobs = None if source.loose else f"blobs_{uuid.uuid4().hex[:12]}"
        self.counts: Counter[str] = Counter()
        self.failed: list[Failure] = []

    def run(self) -> None:
        done = 0
        self._reporter.advance("Adding", 0, self._source.total)
        for chunk in _chunks(self._source.entries):
            images = Images(self._store)
            known = self._known(images, chunk)
            pairs = list(zip(chunk, known, strict=True))
            tasks = (pairs[start : start + _TASK_ENTRIES] for start in range(0, len(pairs), _TASK_ENTRIES))
            contents: list[_Content | str | None] = []
            for results in map_ahead(lambda task: [self._inspect(*pair) for pair in task], tasks, min(cores(), 16)):
                contents += results
                self._reporter.advance("Adding", done + len(contents), self._source.total)
            self._commit(images, zip(chunk, known, contents, strict=True))
            done += len(chunk)
        if not self._source.partial:
            self._retire_missing()

    def _paths(self, images: Images) -> str:
        """A query for the current images under this source, however they were first added."""
        self._db.register("stored", images.table)
        known = prefixes(self._store)
        roots = define(self._db, "roots", [known[number] for number in sorted(known)])
        here = define(self._db, "here", [self._prefix])
        return f"""
            SELECT * REPLACE ({roots}[root] || path AS path) FROM stored
            WHERE split <> '{RETIRED}' AND starts_with({roots}[root] || stored.path, {here}[1])"""

    def _known(self, images: Images, chunk: list[Entry]) -> list[_Known | None]:
        known: list[_Known | None] = [None] * len(chunk)
        if images.count:
            paths = [self._prefix + entry.path for entry in chunk]
            self._db.register("chunk", pa.table({"position": np.arange(len(chunk)), "path": paths}))
            columns = ", ".join(f"i.{name}" for name in _Known._fields)
            query = f"SELECT c.position, {columns} FROM ({self._paths(images)}) i JOIN chunk c USING (path)"
            for position, *row in self._db.execute(query).fetchall():
                known[position] = _Known(*row)
        return known

    def _inspect(self, entry: Entry, known: _Known | None) -> _Content | str | None:
        """The entry's new content, or the reason why it can't be used, or None if it is as the store knows it."""
        if entry.problem:
            return entry.problem
        try:
            data, mtime = entry.data, 0
            if data is None:
                path = self._prefix + entry.path
                stat = os.stat(path)
                mtime = stat.st_mtime_ns
                untouched = known and (known.file_size, known.file_mtime) == (stat.st_size, mtime)
                if untouched and path not in self._failed_before:
                    return None
                data = read_file(path)
            digest = content_hash(data)
            return None if known and known.hash == digest else _Content(digest, len(data), mtime, examine(data))
        except OSError as error:
            return f"can't be read: {error.strerror}"
        except Unusable as error:
            return str(error)

    def _commit(self, images: Images, results: Iterable[tuple[Entry, _Known | None, _Content | str | None]]) -> None:
        rows: list[dict[str, Any]] = []
        edits, kept, white, first_id = [], [], 0.0, images.count
        for entry, known, content in results:
            if known and known.id < len(self._seen):
                self._seen[known.id] = True
            if isinstance(content, str):
                self.failed.append(Failure(self._prefix + entry.path, content, known.id if known else None))
                continue
            split, label = self._placement(entry, known)
            if content:
                self.counts["added"] += 1
                rows.append(self._row(first_id + len(rows), entry, content, split, label))
                kept.append(entry.data)
                white = max(white, content.facts.white)
            if known and content:
                self.counts["changed"] += 1
                edits.append((known.id, RETIRED, known.true_label))
            elif known and (split, label) != (known.split, known.true_label):
                self.counts["moved" if split != known.split else "relabeled"] += 1
                edits.append((known.id, split, label))
            elif known:
                self.counts["known"] += 1
                self.counts["elsewhere"] += not self._split and split != "unlabeled"
            self.counts["without_label"] += bool(self._split) and self._split != "unlabeled" and label is None

        self._root = raise_white(self._store, self._root, white, self._reporter)
        failures.update(self._store, self.failed)
        if rows and self._blobs:
            uri = self._store.uri(self._blobs)
            blobs = pa.table([[row["id"] for row in rows], kept], schema=BLOBS)
            tables.append(uri, blobs, tables.find(uri), merge=False)
        self._revise(images, rows, edits)

    def _placement(self, entry: Entry, known: _Known | None) -> tuple[str, str | None]:
        """The split and true label that an entry should have."""
        if self._split is None and known:
            return (
                known.split,
                entry.label or known.true_label if known.root == self._root.number else known.true_label,
            )
        if self._split is None or (self._split == "labeled" and entry.label is None):
            return "unlabeled", entry.label
        return self._split, entry.label

    def _row(self, image: int, entry: Entry, content: _Content, split: str, label: str | None) -> dict[str, Any]:
        return {
            "id": image,
            "root": self._root.number,
            "path": entry.path,
            "split": split,
            "true_label": label,
            "hash": content.hash,
            "width": content.facts.width,
            "height": content.facts.height,
            "plain": content.facts.plain,
            "file_size": content.size,
            "file_mtime": content.mtime,
            "blobs": self._blobs,
        } | {self._columns[name]: value for name, value in (entry.metadata or {}).items()}

    def _revise(self, images: Images, rows: list[dict[str, Any]], edits: list[tuple[int, str, str | None]]) -> None:
        if rows or edits:
            schema = _widened(images.schema, self._source.metadata, self._columns)
            added = pa.table([pa.array([row.get(f.name) for row in rows]).cast(f.type) for f in schema], schema=schema)
            changes = pa.Table.from_pylist([dict(zip(EDIT.names, edit, strict=True)) for edit in edits], EDIT)
            revise(images, self._db, added, changes)

    def _retire_missing(self) -> None:
        """Retire the images that have left this source, and forget failures that no longer apply."""
        images, gone = Images(self._store), []
        if len(self._seen):
            self._db.register("unseen", pa.table({"id": np.flatnonzero(~self._seen)}))
            query = f"SELECT id, path, true_label FROM ({self._paths(images)}) SEMI JOIN unseen USING (id)"
            gone = [row for row in self._db.execute(query).fetchall() if not os.path.lexists(row[1])]
        self.counts["gone"] = len(gone)
        self._revise(images, [], [(image, RETIRED, label) for image, _, label in gone])
        failures.update(self._store, self.failed, lambda failure: failure.path.startswith(self._prefix))


def _chunks(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        size += len(entry.data or b"")
        if len(chunk) >= CHUNK_ENTRIES or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _column_names(names: list[str]) -> dict[str, str]:
    """The SQL name of each metadata column. SQL ignores case, and Lance reads dots and backticks as syntax."""
    columns: dict[str, str] = {}
    for name in names:
        column = re.sub(r"[.`]", "_", name)
        while (
            not column or column.startswith("_") or column.lower() in RESERVED | {c.lower() for c in columns.values()}
        ):
            column = f"meta_{column}"
        columns[name] = column
    return columns


def _widened(schema: pa.Schema, metadata: pa.Schema, columns: dict[str, str]) -> pa.Schema:
    """`schema` with the source's metadata columns. `columns` takes the store's spelling of those that it has."""
    stored = {field.name.lower(): field for field in schema}
    for field in metadata:
        present = stored.get(columns[field.name].lower())
        if present is None:
            schema = schema.append(pa.field(columns[field.name], field.type))
        elif present.type in (field.type, pa.string()) or (field.type, present.type) == (
            pa.int64(),
            pa.float64(),
        ):
            columns[field.name] = present.name
        else:
            raise NslabelsError(
                f"Column {field.name} holds {field.type} here and {present.type} in the store. "
                "Rename or convert it in the source."
            )
    return schema
