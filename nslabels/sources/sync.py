"""Reconciling a source's entries with what the store already knows of them."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.io.decode import content_hash
from nslabels.io.image_files import read_file
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.sources import departures, near_copies, resaves
from nslabels.sources.contents import Content, Finding, Inspector, Request
from nslabels.sources.entries import Entry, Source
from nslabels.sources.metadata import Columns
from nslabels.sources.resaves import Resave
from nslabels.sources.roots import query_below, raise_white, settle_root
from nslabels.store import Store, decisions, failures, tables
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, HELD_OUT, HIDDEN, WITH_LABELS, Images, prefix, prefixes
from nslabels.store.reader import BLOBS
from nslabels.store.records import Grouping
from nslabels.store.revision import Revision, revise, upgraded
from nslabels.store.row_updates import conform
from nslabels.threads import grouped

# Each chunk is a commit, so a long `add` that is stopped keeps its work.
CHUNK_ENTRIES = 250_000
CHUNK_BYTES = 512 << 20
CHUNK_SECONDS = 60.0
_CONTENT_COLUMNS = Content._fields[: Content._fields.index("depth")]
# An archive's member gets this ending, with part of its hash, if an earlier archive had other bytes under its name.
_NAME_ENDING = "~[0-9a-f]{8}$"
_EXTENSION = r"\.\w+$"

Row = dict[str, Any]  # of the `images` table


class Match(NamedTuple):
    """This pairs an entry with the image that the store has for it, if any."""

    entry: Entry
    known: Row | None = None
    name_taken: bool = False  # by another image whose bytes the store keeps
    converted: bool = False  # the known image's file has given way to this one, in another format


@dataclass
class _Commit:
    """This gathers what one commit writes."""

    next_id: int
    due: float = field(default_factory=lambda: time.monotonic() + CHUNK_SECONDS)
    ids: list[int] = field(default_factory=list)  # of the entries that are images
    rows: list[Row] = field(default_factory=list)
    seen: list[tuple[Match, Row]] = field(default_factory=list)  # each usable entry, and its row
    resaves: list[Resave] = field(default_factory=list)
    blobs: dict[int, bytes | None] = field(default_factory=dict)
    thumbnails: dict[int, bytes] = field(default_factory=dict)
    depths: set[tuple[int, str, float]] = field(default_factory=set)  # root, kind of image, white level


class SourceSync:
    """This is one run of `add`. `counts` tallies what became of the entries, and `ids` are the images they are now.

    It changes what a source says of an image, and never takes a decision back. Without `move_known`, `split` and the
    labels apply to new images only.
    """

    def __init__(
        self, store: Store, source: Source, split: Split | None, reporter: Reporter, *, move_known: bool = True
    ) -> None:
        self._store = store
        self._source = source
        self._split = split
        self._reporter = reporter
        self._move_known = move_known
        self._root = settle_root(store, source.location, source.loose, reporter)
        self._prefix = prefix(store, self._root)
        self._failed_before = set(failures.read(store)["path"].to_pylist())
        self._blobs = None if source.loose else f"blobs_{uuid.uuid4().hex[:12]}"
        self._groups = {grouping.column for grouping in store.catalog.all(Grouping)}
        self._ids: list[tables.Ids] = []
        self.counts: Counter[str] = Counter()
        self.former_names: set[str] = set()  # labels that `classes` has renamed, merged or dropped
        self.failed: list[Failure] = []

    @property
    def ids(self) -> tables.Ids:
        return np.concatenate([np.empty(0, np.int64), *self._ids])

    def run(self, inspector: Inspector, task: str = "Adding") -> None:
        total = self._source.total
        before = upgraded(self._store)
        # Making these now saves reading each file again.
        thumbnails = self._split in HELD_OUT or len(near_copies.held_out_ids(before)) > 0
        done = 0
        self._reporter.advance(task, 0, total)
        for chunk in grouped(self._source.entries, _share_of_chunk, CHUNK_ENTRIES):
            images = upgraded(self._store)
            columns = Columns(images.schema, self._source.metadata)
            for name in columns.turned_to_text:
                self._reporter.note(f"Column {name} holds another type here than in the store, so it is now text.")
            # A source names no file twice, so there is nothing to match among the images that it has just added.
            has_others = images.count > self.counts["added"]
            matches = self._match(images, columns, chunk) if has_others else list(map(Match, chunk))
            commit = _Commit(images.count)
            for match in matches:
                if match.entry.problem:
                    self._gather(commit, columns, match, match.entry.problem)
                    done += 1
            readable = [match for match in matches if not match.entry.problem]
            waiting = iter(readable)
            for findings in inspector.inspect(list(map(self._request, readable)), thumbnails=thumbnails):
                if time.monotonic() > commit.due:
                    images = self._commit(images, columns, commit)
                    commit = _Commit(images.count)
                for finding, match in zip(findings, waiting, strict=False):
                    self._gather(commit, columns, match, finding)
                done += len(findings)
                self._reporter.advance(task, done, total)
            self._commit(images, columns, commit)
        self._reporter.advance(task, done, done)
        self._forget_missing(before.count)

    def _match(self, images: Images, columns: Columns, chunk: list[Entry]) -> list[Match]:
        paths = pa.table({"place": np.arange(len(chunk)), "name": [self._prefix + entry.path for entry in chunk]})

        def joined(some: pa.Table, condition: str) -> Iterable[tuple[int, Row]]:
            found = query_below(images, self._root, f"SELECT id, place FROM here JOIN other ON {condition}", some)
            rows = images.by_id.take(found["id"].to_numpy(), images.table.schema.names)
            return zip(found["place"].to_pylist(), conform(rows, _with_hidden(columns)).to_pylist(), strict=True)

        name = "full_path" if self._source.loose else f"regexp_replace(full_path, '{_NAME_ENDING}', '')"
        namesakes: list[list[Row]] = [[] for _ in chunk]
        for place, row in joined(paths, f"name = {name}"):
            namesakes[place].append(row)
        matches = [self._match_one(images, entry, rows) for entry, rows in zip(chunk, namesakes, strict=True)]

        # `1.jpg` in place of `1.png` is a file that was saved again. A pool image has nothing to hand on.
        if self._source.loose and not all(namesakes):
            stems = [f"regexp_replace({column}, '{_EXTENSION}', '')" for column in ("name", "full_path")]
            condition = f"{' = '.join(stems)} WHERE split <> 'unlabeled' OR corrected_at IS NOT NULL ORDER BY place, id"
            folders = prefixes(self._store)
            replaced = set()
            for place, row in joined(paths.filter([not rows for rows in namesakes]), condition):
                is_free = matches[place].known is None and row["id"] not in replaced and row["hash"]
                if is_free and not fs.is_file(folders[row["root"] - 1] + row["path"]):
                    matches[place] = Match(chunk[place], row, converted=True)
                    replaced.add(row["id"])
        return matches

    def _match_one(self, images: Images, entry: Entry, namesakes: list[Row]) -> Match:
        """A file is known by its path. The store has the only copy of an archive's member, so that must also agree."""
        if not namesakes or entry.data is None:
            return Match(entry, namesakes[0] if namesakes else None)
        digest = content_hash(entry.data)
        for row in namesakes:
            if row["hash"] == digest:
                return Match(entry, row)
        for row in namesakes:
            is_decided = row["corrected_at"] is not None or row["split"] not in ("labeled", "unlabeled")
            if is_decided:
                before = resaves.thumbnails(images, np.array([row["id"]]))[0].as_py()
                if resaves.same_picture(before, resaves.thumbnail(entry.data, row["width"], row["height"])):
                    return Match(entry, row)
        return Match(entry, name_taken=True)

    def _request(self, match: Match) -> Request:
        """Return what to look at. A file of the known size and time is not read, unless it has failed since."""
        entry = match.entry
        path = self._prefix + entry.path
        known = None if match.converted else match.known
        if known is None:
            return Request(path, entry.data, entry.stamp, None, None)
        stamp = None if path in self._failed_before else (known["file_size"], known["file_mtime"])
        return Request(path, entry.data, entry.stamp, stamp, known["hash"])

    def _commit(self, images: Images, columns: Columns, commit: _Commit) -> Images:
        """Commit what has been gathered, and return the images that the next entries build on."""
        for root, kind, white in sorted(commit.depths, reverse=True):
            raise_white(self._store, root, kind, white, self._reporter)
        usable = {self._prefix + match.entry.path for match, _ in commit.seen}
        failures.update(self._store, self.failed, lambda failure: failure.path in usable)
        if commit.blobs and self._blobs:
            uri = self._store.uri(self._blobs)
            blobs = pa.table([list(commit.blobs), list(commit.blobs.values())], schema=BLOBS)
            tables.append(uri, blobs, tables.find(uri), merge=False)
        rows = pa.Table.from_pylist(commit.rows, _with_hidden(columns)) if commit.rows else None
        labels_left_behind = 0

        def plan(newest: Images) -> Revision:
            nonlocal labels_left_behind
            # A person's decision in the meantime does no harm, but another source's rows would be overwritten.
            if newest.log.syncs != images.log.syncs:
                raise tables.Conflict("Another command added images meanwhile. Run this one again when that has ended.")
            carried, labels_left_behind = resaves.carried_decisions(newest, commit.resaves)
            return Revision(rows=rows, decided=[carried, self._held_out(newest, commit, carried)], command="add")

        revised = revise(self._store, plan).images
        if commit.thumbnails:
            greys = np.frombuffer(b"".join(commit.thumbnails.values()), np.uint8)
            near_copies.keep_thumbnails(self._store, np.array(list(commit.thumbnails)), greys)
        self._ids.append(np.array(commit.ids, np.int64))
        self.counts["uncorrected"] += labels_left_behind
        self._tally(revised, commit.seen)
        return revised

    def _gather(self, commit: _Commit, columns: Columns, match: Match, content: Finding) -> None:
        """Put what was found of an entry into `commit`."""
        entry, known, name_taken, converted = match
        if isinstance(content, str):
            known_id = known["id"] if known and not converted else None
            self.failed.append(Failure(self._prefix + entry.path, content, known_id))
            commit.ids += [] if known_id is None else [known_id]
            return
        row = dict(known or ())
        if content:
            row.update(zip(_CONTENT_COLUMNS, content, strict=False))
        if entry.metadata:
            row |= self._metadata(columns, entry, known)
        row["_source_split"], row["_source_label"] = self._source_facts(entry, known)
        if content and (not known or known["hash"]):  # an image that was registered unread keeps its id
            if not known or self._source.loose:
                row["root"] = self._root.number
                row["path"] = f"{entry.path}~{content.hash[:8]}" if name_taken else entry.path
            row.update(id=commit.next_id, blobs=self._blobs, _twin=None)
            commit.blobs[commit.next_id] = entry.data
            commit.next_id += 1
            if known:
                row |= _label_in_place(known, row)
                commit.rows.append(known | {"split": GONE, "last_split": known["split"]})
                commit.resaves.append(Resave(known, row, partial(_data_of, entry, self._prefix)))
        if row != known:
            commit.rows.append(row)
        if content and content.depth:
            commit.depths.add((row["root"], *content.depth))
        if content and content.thumbnail:
            commit.thumbnails[row["id"]] = content.thumbnail
        commit.seen.append((match, row))
        commit.ids.append(row["id"])

    def _asked_split(self, known: Row | None) -> Split | None:
        return self._split if known is None or self._move_known else None

    def _source_facts(self, entry: Entry, known: Row | None) -> tuple[str, str | None]:
        """Return the split and the label that the source now gives an image. A blank label erases none."""
        asked = self._asked_split(known)
        if known is None:
            return _placed(asked or "unlabeled", entry.label)
        split, label = known["_source_split"], known["_source_label"]
        if self._is_protected(known):
            return split, label
        # Only the user can say that a folder's name is a known image's class.
        if entry.label is not None and (asked in WITH_LABELS or (self._source.states_labels and self._move_known)):
            return _placed(asked or split, entry.label)
        if asked in WITH_LABELS and split not in WITH_LABELS:  # the pool's label may be any folder's name
            return (split, label) if asked == "labeled" else (asked, None)
        return _placed(asked or split, label)

    def _is_protected(self, known: Row) -> bool:
        """Return whether an image is held out, and this source is neither its own nor the labelled set it came from."""
        asked = self._asked_split(known)
        if known["split"] not in HELD_OUT or asked == known["split"]:
            return False
        return known["_source_split"] in HELD_OUT or asked not in ("labeled", None)

    def _metadata(self, columns: Columns, entry: Entry, known: Row | None) -> Row:
        """Return the entry's metadata. A blank erases nothing, and only its own source regroups a held-out image."""
        values = {name: value for name, value in columns.values(entry.metadata).items() if value is not None}
        if known and self._groups and self._is_protected(known):
            return {name: value for name, value in values.items() if name not in self._groups or known[name] is None}
        return values

    def _held_out(self, images: Images, commit: _Commit, carried: pa.Table) -> pa.Table:
        """Return the decisions that hold this source's images out, for those that have none yet."""
        if self._split not in HELD_OUT:
            return decisions.SCHEMA.empty_table()
        wanted = [
            row
            for match, row in commit.seen
            if self._asked_split(match.known) and not (match.known and self._is_protected(match.known))
        ]
        rows = pa.Table.from_pylist(wanted, pa.schema({"id": pa.int64(), "hash": pa.string()}))
        log = pa.concat_tables([decisions.about(images, rows), carried])
        named = decisions.in_force(log, decisions.HOLD_OUT)["id"].combine_chunks()
        return decisions.new(decisions.HOLD_OUT, rows.filter(~pc.field("id").isin(named)), value=self._split)

    def _tally(self, images: Images, seen: list[tuple[Match, Row]]) -> None:
        if not seen:
            return
        counts = self.counts
        classes = self._store.class_changes
        if self._split is None and not any(match.known for match, _ in seen):
            counts["added"] += len(seen)
            return
        outcomes = images.by_id.take(np.array([row["id"] for _, row in seen]), ["split", "true_label", "human_label"])
        for ((entry, known, *_), row), now in zip(seen, outcomes.to_pylist(), strict=True):
            asked = self._asked_split(known)
            if not known or known["id"] != row["id"]:
                counts["added"] += 1
                counts["changed"] += bool(known)
            elif known["split"] != now["split"]:
                counts["moved"] += 1
            else:
                counts["known"] += 1
                counts["relabeled"] += known["true_label"] != now["true_label"]
                counts["elsewhere"] += asked is None and now["split"] != (self._split or "unlabeled")
            if asked and now["split"] != asked and now["split"] not in ("labeled", "unlabeled"):
                counts[f"stay_{now['split']}"] += 1
            if asked in WITH_LABELS and entry.label is not None:
                label = classes.current(entry.label)
                counts["overridden"] += now["human_label"] not in (None, label)
                if label != entry.label:
                    self.former_names.add(entry.label)
            elif asked in WITH_LABELS:
                counts["without_label"] += now["split"] not in WITH_LABELS or now["true_label"] is None

    def _forget_missing(self, first_new_id: int) -> None:
        """Mark the images that have left this source as gone, and forget the failures of files that have."""
        scopes = tuple(self._prefix + scope for scope in self._source.whole)
        if first_new_id:
            keep_places = self._split is None or not self._move_known
            self.counts += departures.mark_gone(self._store, self._root, scopes, self.ids, first_new_id, keep_places)

        def is_stale(failure: Failure) -> bool:
            """An archive in a folder is a source of its own."""
            archive, inside, _ = failure.path.removeprefix(self._prefix).partition("#")
            apart = self._source.loose and inside and fs.is_file(self._prefix + archive)
            return failure.path.startswith(scopes) and not apart

        failures.update(self._store, self.failed, is_stale)


def _placed(split: str, label: str | None) -> tuple[str, str | None]:
    return "unlabeled" if split == "labeled" and label is None else split, label


def _label_in_place(known: Row, row: Row) -> Row:
    """Return the source's facts for a re-saved image whose label came from the held-out file that it replaced."""
    inherited = known["split"] in HELD_OUT and row["_source_split"] == "unlabeled" and known["human_label"] is None
    return {"_source_split": known["split"], "_source_label": known["true_label"]} if inherited else {}


def _with_hidden(columns: Columns) -> pa.Schema:
    return pa.schema([*columns.schema, *HIDDEN])


def _data_of(entry: Entry, folder: str) -> bytes:
    return entry.data or read_file(folder + entry.path)


def _share_of_chunk(entry: Entry) -> float:
    return max(1, len(entry.data or b"") * CHUNK_ENTRIES / CHUNK_BYTES)
