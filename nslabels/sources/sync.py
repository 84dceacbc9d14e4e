"""Reconciling a source's entries with what the store already knows of them."""

import os
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.io.decode import Facts, content_hash, examine
from nslabels.limits import BadImage, check_bytes
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.sources.entries import Entry, Source
from nslabels.sources.metadata import Columns
from nslabels.sources.roots import raise_white, settle_root
from nslabels.store import Store, failures, tables
from nslabels.store.connection import connect, define
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, WITH_LABELS, Images, prefix, prefixes
from nslabels.store.reader import BLOBS, read_file, unreadable
from nslabels.store.records import Root
from nslabels.store.revision import conform, edit, revise
from nslabels.threads import cores, grouped, map_ahead

# Each chunk is a commit, so a long `add` that is stopped keeps its work.
CHUNK_ENTRIES = 250_000
CHUNK_BYTES = 512 << 20
CHUNK_SECONDS = 60.0
_TASK_ENTRIES = 128


Row = dict[str, Any]  # of the `images` table


class Content(NamedTuple):
    hash: str
    size: int
    mtime: int
    facts: Facts

    def columns(self) -> Row:
        facts = self.facts
        sizes = {"width": facts.width, "height": facts.height, "file_size": self.size, "file_mtime": self.mtime}
        return {"hash": self.hash, "plain": facts.plain, **sizes}


class SourceSync:
    """One run of `add`. `counts` tallies what became of the entries, and `ids` are the images that they are now.

    With `keep_val`, images that an earlier run held out of this source stay held out.
    """

    def __init__(
        self,
        store: Store,
        source: Source,
        split: Split | None,
        reporter: Reporter,
        *,
        keep_val: bool = False,
        move_known: bool = True,
    ) -> None:
        self._store, self._source, self._split, self._reporter = store, source, split, reporter
        self._keep_val = keep_val
        self._move_known = move_known
        store.create()
        self._root = settle_root(store, source.location, source.loose, reporter)
        self._prefix = prefix(store, self._root)
        self._failed_before = set(failures.read(store)["path"].to_pylist())
        self._blobs = None if source.loose else f"blobs_{uuid.uuid4().hex[:12]}"
        self._ids: list[tables.Ids] = []
        self.counts: Counter[str] = Counter()
        self.failed: list[Failure] = []

    @property
    def ids(self) -> tables.Ids:
        return np.concatenate([np.empty(0, np.int64), *self._ids])

    def run(self, task: str = "Adding") -> None:
        done, total, before = 0, self._source.total, Images(self._store).count
        self._reporter.advance(task, 0, total)
        for chunk in grouped(self._source.entries, _share_of_chunk, CHUNK_ENTRIES):
            self._store.catalog.refresh()
            images = Images(self._store)
            columns = Columns(images.schema, self._source.metadata)
            for name in columns.turned_to_text:
                self._reporter.note(f"Column {name} holds another type here than in the store, so it is now text.")
            pairs = list(zip(chunk, self._known(images, columns, chunk), strict=True))
            size, workers = (4, fs.READERS) if fs.is_remote(self._prefix) else (_TASK_ENTRIES, min(cores(), 16))
            tasks = (pairs[start : start + size] for start in range(0, len(pairs), size))
            contents: list[Content | str | None] = []
            committed, due = 0, time.monotonic() + CHUNK_SECONDS
            for results in map_ahead(self._inspect, tasks, workers):
                contents += results
                self._reporter.advance(task, done + len(contents), total)
                if len(contents) == len(pairs) or time.monotonic() > due:
                    some = zip(pairs[committed:], contents[committed:], strict=False)
                    images = self._commit(images, columns, ((*pair, content) for pair, content in some))
                    committed, due = len(contents), time.monotonic() + CHUNK_SECONDS
            done += len(chunk)
        if done != total:
            self._reporter.advance(task, done, done)
        self._forget_missing(before)

    def _known(self, images: Images, columns: Columns, chunk: list[Entry]) -> list[Row | None]:
        known: list[Row | None] = [None] * len(chunk)
        if images.count:
            paths = pa.table({"place": np.arange(len(chunk)), "full_path": [self._prefix + e.path for e in chunk]})
            found = under(images, self._root, "SELECT id, place FROM here JOIN other USING (full_path)", paths)
            rows = conform(images.by_id.take(found["id"].to_numpy(), images.schema.names), columns.schema)
            for place, row in zip(found["place"].to_pylist(), rows.to_pylist(), strict=True):
                known[place] = row
        return known

    def _inspect(self, pairs: list[tuple[Entry, Row | None]]) -> list[Content | str | None]:
        named = ((entry, self._prefix + entry.path, known) for entry, known in pairs)
        return [inspect(entry, path, known, distrust=path in self._failed_before) for entry, path, known in named]

    def _commit(
        self, images: Images, columns: Columns, results: Iterable[tuple[Entry, Row | None, Content | str | None]]
    ) -> Images:
        """Returns the table as this commit left it: what we know of later entries is no newer than that."""
        rows: list[Row] = []
        ids, kept, mended, depths, next_id = [], {}, set(), set(), images.count
        for entry, known, content in results:
            path = self._prefix + entry.path
            if isinstance(content, str):
                self.failed.append(Failure(path, content, known["id"] if known else None))
                ids += [known["id"]] if known else []
                continue
            row = self._row(entry, known, content) | columns.values(entry.metadata)
            if content and (not known or known["hash"]):  # an image that was registered unread keeps its id
                row |= {"id": next_id, "root": self._root.number, "path": entry.path, "blobs": self._blobs}
                row |= dict.fromkeys(["human_label", "rejected", "corrected_at", "near_copy_of"])
                kept[next_id], next_id = entry.data, next_id + 1
                rows += [known | {"split": GONE, "last_split": known["split"]}] if known else []
            if row != known:
                rows.append(row)
            if content and content.facts.depth:
                depths.add((row["root"], *content.facts.depth))
            ids.append(row["id"])
            mended.add(path)
            self._tally(known, row)

        for root, kind, white in sorted(depths, reverse=True):
            raise_white(self._store, root, kind, white, self._reporter)
        failures.update(self._store, self.failed, lambda failure: failure.path in mended)
        if kept and self._blobs:
            uri = self._store.uri(self._blobs)
            tables.append(uri, pa.table([list(kept), list(kept.values())], schema=BLOBS), tables.find(uri), merge=False)
        version = revise(images, pa.Table.from_pylist(rows, columns.schema)) if rows else None
        self._ids.append(np.array(ids, np.int64))
        return Images(self._store, version) if version else images

    def _row(self, entry: Entry, known: Row | None, content: Content | None) -> Row:
        """What an entry's row should say, but for its metadata and any new identity."""
        split, label = self._split or "unlabeled", entry.label
        # A file that has been saved again keeps its place. A dataset's row with other bytes is just another image.
        if known and (self._source.loose or content is None):
            if self._split is None or not self._move_known or (self._keep_val and known["split"] == "val"):
                split = known["split"]
            # Only the user can say that a folder's name is a known image's class, or that it has none.
            if self._split not in WITH_LABELS and not (self._source.states_labels and label is not None):
                label = known["true_label"]
            if label is not None and content is None and split in WITH_LABELS and known["human_label"]:
                self.counts["overridden"] += self._split in WITH_LABELS and label != known["human_label"]
                label = known["human_label"]
        if split == "labeled" and label is None:
            split = "unlabeled"
        return (known or {}) | (content.columns() if content else {}) | {"split": split, "true_label": label}

    def _tally(self, known: Row | None, row: Row) -> None:
        counts = self.counts
        if not known or known["id"] != row["id"]:
            counts["added"] += 1
            counts["changed"] += bool(known)
            if known and self._source.loose and (known["human_label"] or known["rejected"]):
                counts["uncorrected"] += 1
        elif known["split"] != row["split"]:
            counts["moved"] += 1
        else:
            counts["known"] += 1
            counts["relabeled"] += known["true_label"] != row["true_label"]
            counts["elsewhere"] += self._split is None and row["split"] != "unlabeled"
        counts["without_label"] += self._split in WITH_LABELS and row["true_label"] is None

    def _forget_missing(self, known_before: int) -> None:
        """Mark the images that have left this source as gone, and forget the failures of files that have."""
        scopes = tuple(self._prefix + scope for scope in self._source.whole)
        if known_before:
            images, unseen = Images(self._store), np.setdiff1d(np.arange(known_before), self.ids)
            gone = {*missing(images, self._root, scopes, unseen), *superseded(images)}
            self.counts["gone"] = len(gone)
            mark_gone(images, list(gone))

        def is_stale(failure: Failure) -> bool:
            """An archive in a folder is a source of its own."""
            archive, inside, _ = failure.path.removeprefix(self._prefix).partition("#")
            apart = self._source.loose and inside and fs.is_file(self._prefix + archive)
            return failure.path.startswith(scopes) and not apart

        failures.update(self._store, self.failed, is_stale)


def _share_of_chunk(entry: Entry) -> float:
    return max(1, len(entry.data or b"") * CHUNK_ENTRIES / CHUNK_BYTES)


def inspect(entry: Entry, path: str, known: Row | None, *, distrust: bool) -> Content | str | None:
    """The entry's new content, or the reason why it can't be used, or None if it is as the store knows it.

    A loose file of the known size and time is not read, unless we `distrust` it.
    """
    if entry.problem:
        return entry.problem
    try:
        data, mtime = entry.data, 0
        if data is None:
            size, mtime = entry.stamp or _stamp(path)
            if known and not distrust and (known["file_size"], known["file_mtime"]) == (size, mtime):
                return None
            data = read_file(path)
        check_bytes(len(data))
        digest = content_hash(data)
        return None if known and known["hash"] == digest else Content(digest, len(data), mtime, examine(data))
    except BadImage as error:
        return str(error)


def _stamp(path: str) -> tuple[int, int]:
    try:
        return fs.stamp(path)
    except OSError as error:
        raise unreadable(path, error) from None


def under(images: Images, root: Root, select: str, other: pa.Table) -> pa.Table:
    """Run a query over `other` and `here`: the current images below `root`, whichever source brought them."""
    with connect() as db:
        db.register("stored", images.table)
        db.register("other", other)
        roots = define(db, "roots", prefixes(images.store))
        return db.sql(f"""
            WITH here AS (
                SELECT id, {roots}[root] || path AS full_path FROM stored
                WHERE split <> '{GONE}' AND (blobs IS NULL) = {root.loose}
                  AND starts_with(full_path, {roots}[{root.number}])
            ) {select}""").to_arrow_table()


def missing(images: Images, root: Root, scopes: tuple[str, ...], unseen: tables.Ids) -> list[int]:
    """Those of `unseen` whose paths start with one of `scopes`, and which are not on disk either."""
    if not len(unseen) or not scopes:
        return []
    rows = under(images, root, "FROM here SEMI JOIN other USING (id)", pa.table({"id": unseen})).to_pylist()
    return [r["id"] for r in rows if r["full_path"].startswith(scopes) and not _exists(r["full_path"])]


def _exists(path: str) -> bool:
    return fs.is_file(path) if fs.is_remote(path) else os.path.lexists(path)


def superseded(images: Images) -> list[int]:
    """Images whose whole folder has vanished, and that have a copy in the same split elsewhere to take over."""
    store = images.store
    lost = [r.number for r in store.catalog.all(Root) if r.loose and not fs.is_folder(prefix(store, r))]
    if not lost:
        return []
    with connect() as db:
        db.register("stored", images.table)
        found = db.execute(
            f"""SELECT id FROM (FROM stored WHERE list_contains($lost, root) AND split <> '{GONE}')
                SEMI JOIN (FROM stored WHERE NOT list_contains($lost, root)) USING (hash, split)""",
            {"lost": lost},
        )
        return [image for (image,) in found.fetchall()]


def mark_gone(images: Images, ids: list[int]) -> None:
    if ids:
        distinct = np.unique(ids)
        edit(images, distinct, split=GONE, last_split=images.by_id.take(distinct, ["split"])["split"])
