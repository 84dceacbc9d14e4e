"""Telling which rows of an exported table a person has edited. The rest are a model's guesses, not anybody's labels."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import NslabelsError, counted, listing, require
from nslabels.io import cells, paths
from nslabels.io.headers import column_key
from nslabels.io.labels import LABEL_COLUMNS
from nslabels.io.table_reader import TableReader
from nslabels.store import Store, decisions, manifests, tables
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration, Manifest

REJECT_COLUMNS = ("reject", "rejected")
TRUTH_COLUMN = "true_label"
Mask = NDArray[np.bool_]

# The `exports` table has one fragment for each recent export that named images.
_SCHEMA = pa.schema(dict.fromkeys(["name", "path", "label", "reject", TRUTH_COLUMN], pa.string()))
_EXPORTS_KEPT = 8
_MAX_ROWS = tables.FRAGMENT_ROWS  # which is also all that a spreadsheet holds
_MODEL_COLUMNS = {"iteration", "label_id", "conf", "margin", "entropy", "top_ids", "prev_label", "flips", "repeats"}
_CONF_TOLERANCE = 0.0051  # a spreadsheet may save two decimals
_SAMPLE = 2000  # rows, to tell which iteration or manifest a table came from
# The share of a table's labels that must be an export's, for it to count as all of that export, or as a large part.
_AGREEMENT_IF_WHOLE = 0.5
_AGREEMENT_IF_PART = 0.9
_MIN_EVIDENCE = 3  # val rows of each kind, to suspect a table that has no mark of an export
_ALL_ROWS = "Keep only the rows that a person has labelled or checked, and pass --all-rows."


class Recorder:
    """This notes what an export says of each image as its rows pass, for `correct` to compare with later."""

    def __init__(self, names: list[str]) -> None:
        keys = list(map(column_key, names))
        usual = (paths.COLUMN_NAMES, LABEL_COLUMNS, REJECT_COLUMNS, (TRUTH_COLUMN,))
        self._places = [next((keys.index(name) for name in some if name in keys), None) for some in usual]
        self._batches: list[list[pa.ChunkedArray]] | None = None if self._places[0] is None else []
        self._count = 0

    def watch(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            self._count += len(batch)
            if self._count > _MAX_ROWS:
                self._batches = None
            if self._batches is not None:
                self._batches.append([_text_column(batch, place) for place in self._places])
            yield batch

    def save(self, store: Store, out: Path) -> None:
        if not self._batches or not self._count or not store.writable:
            return
        name = _name_of(out)
        parts = [pa.table([pa.repeat(name, len(some[0])), *some], schema=_SCHEMA) for some in self._batches]
        uri = store.uri("exports")
        written = tables.write(uri, pa.concat_tables(parts))
        while True:
            table = tables.find(uri)
            earlier = [] if table is None else [fragment.metadata for fragment in table.get_fragments()]
            with suppress(tables.Conflict):
                tables.commit(uri, [*earlier, *written][-_EXPORTS_KEPT:], _SCHEMA, table)
                return


def _text_column(batch: pa.RecordBatch, place: int | None) -> pa.ChunkedArray:
    if place is not None:
        with suppress(pa.ArrowException, NslabelsError):  # no path or label has such a type
            return cells.text(pa.chunked_array([batch.column(place)]))
    return pa.chunked_array([pa.nulls(len(batch), pa.string())])


def _name_of(file: Path) -> str:
    return file.stem.encode(errors="replace").decode()


class Unedited(NamedTuple):
    """These say, for each row, whether its cell is as nslabels wrote it."""

    label: Mask
    reject: Mask


class _Guesses(NamedTuple):
    """These are what an iteration or a manifest says of some images. Both are null for an image that it lacks."""

    labels: pa.ChunkedArray
    conf: pa.ChunkedArray


class Comparison:
    """This compares a table that has come to `correct` with what nslabels may have exported.

    `given` has each row's `path` as written, `label` and `reject`. `pairs` has `row` and `id` for each image that ever
    had a row's path, since a file may have been saved again after the export.
    """

    def __init__(self, images: Images, reader: TableReader, rows: pa.Table, given: pa.Table, pairs: pa.Table) -> None:
        self._images = images
        self._store = images.store
        self._reader = reader
        self._rows = rows
        self._given = given
        self._labels = self._store.class_changes.aliased(given["label"])
        self._places: tables.Ids = pairs["row"].to_numpy()
        self._ids: tables.Ids = pairs["id"].to_numpy()

    def unedited(self) -> Unedited | None:
        """Return which cells are unedited, or None if the table is a person's own. An unclear one is refused."""
        # In a sheet from `pick` or `audit`, the model's guess has a column of its own.
        marks = set() if "suggested" in self._reader.columns else _MODEL_COLUMNS.intersection(self._reader.columns)
        has_labels = self._labels.null_count < len(self._labels)
        no_reject = self._given["reject"].is_null().to_numpy()
        if has_labels and "iteration" in marks and (same := self._by_iteration_column()) is not None:
            return Unedited(same, no_reject)
        if self._record is not None:
            return self._by_record(self._record)
        if has_labels and marks:
            return Unedited(self._by_confidence(marks), no_reject)
        if has_labels:
            self._refuse_guesses_for_val()
        return None

    def _by_iteration_column(self) -> Mask | None:
        numbers = cells.fractions(self._rows["iteration"])[self._places]
        stored = {iteration.number: iteration for iteration in self._store.complete_iterations()}
        named = set(numbers[~np.isnan(numbers)].tolist())
        if not named or not named <= stored.keys():
            return None
        same = np.zeros(len(numbers), bool)
        for number in named:
            pairs = np.flatnonzero(numbers == number)
            same[pairs] = self._agrees(self._guesses(stored[int(number)], pairs), pairs)
        return self._by_row(same)

    def edited_truths(self, truths: pa.ChunkedArray) -> Mask:
        """Return which cells of the table's column `true_label` have a class other than the one that was exported."""
        aliased = self._store.class_changes.aliased
        truths = aliased(truths)
        if (exported := self._record) is not None and exported[TRUTH_COLUMN].null_count < len(exported):
            same = _among(self._given["path"], truths, exported["path"], aliased(exported[TRUTH_COLUMN]))
        else:  # any label that the image has had may be the exported one
            rows = self._images.by_id.take(self._ids, ["id", "hash", "true_label"])
            log = decisions.about(self._images, rows)
            sources = self._images.by_id.take(self._ids, ["_source_label"] if self._images.has_log else ["true_label"])
            ids = pa.chunked_array([*rows["id"].chunks * 2, *log["id"].chunks]).cast(pa.string())
            labels = pa.chunked_array([*rows["true_label"].chunks, *sources[0].chunks, *log["label"].chunks])
            same = self._by_row(_among(rows["id"].cast(pa.string()), truths.take(self._places), ids, aliased(labels)))
        edited: Mask = truths.is_valid().to_numpy() & ~same
        return edited

    def _by_record(self, exported: pa.Table) -> Unedited:
        written = self._given["path"]
        return Unedited(
            _among(written, self._labels, exported["path"], self._store.class_changes.aliased(exported["label"])),
            _among(written, self._given["reject"], exported["path"], pc.utf8_lower(exported["reject"])),
        )

    @cached_property
    def _record(self) -> pa.Table | None:
        """The recent export that has all the table's paths, and has its name or else is mostly the same."""
        table = tables.find(self._store.uri("exports"))
        written = self._given["path"]
        distinct = written.unique()
        best = None
        best_agreement = 0.0
        for fragment in reversed(table.get_fragments()) if table is not None else ():
            size = fragment.count_rows()
            has_name = fragment.to_table(columns=["name"], limit=1)["name"][0].as_py() == _name_of(self._reader.path)
            if size < len(distinct) or not (has_name or size <= 2 * len(written)):
                continue
            exported = fragment.to_table()
            if not pc.all(pc.is_in(distinct, exported["path"].combine_chunks())).as_py():
                continue
            if has_name:
                return exported
            needed = _AGREEMENT_IF_WHOLE if size == len(written) else _AGREEMENT_IF_PART
            agreement = self._by_record(exported).label.mean()
            is_blank_sheet = size == len(written) and exported["label"].null_count == size
            if (agreement >= needed or is_blank_sheet) and (best is None or agreement > best_agreement):
                best = exported
                best_agreement = agreement
        return best

    def _by_confidence(self, marks: set[str]) -> Mask:
        """Compare with the iteration or manifest that the table's confidences and labels are most like."""
        sample = np.arange(len(self._ids))[:: max(1, len(self._ids) // _SAMPLE)]
        conf = cells.fractions(self._rows["conf"])[self._places[sample]] if "conf" in marks else None
        sources: list[Iteration | Manifest] = [*self._store.kept_manifests(), *self._store.complete_iterations()]
        best = None
        best_score = 0.0
        for source in sources:
            guesses = self._guesses(source, sample)
            agreement = fit = float(self._agrees(guesses, sample).mean()) if len(sample) else 0.0
            if conf is not None and len(sample):
                fit = float((abs(guesses.conf.cast(pa.float64()).to_numpy() - conf) <= _CONF_TOLERANCE).mean())
            is_that_kind = isinstance(source, Manifest) == ("repeats" in marks)
            score = 2 * fit + agreement + is_that_kind
            if fit >= 0.5 and score >= best_score:
                best = source
                best_score = score
        require(
            best,
            f"{self._reader.path} has {listing(sorted(marks))}, so its labels are a model's guesses, but no iteration "
            f"or manifest here shows which rows were edited. {_ALL_ROWS}",
        )
        assert best is not None
        everything = np.arange(len(self._ids))
        return self._by_row(self._agrees(self._guesses(best, everything), everything))

    def _refuse_guesses_for_val(self) -> None:
        """Refuse a table that lists val at large, and sides with a teacher wherever that disagrees with the truth."""
        rows = self._images.by_id.take(self._ids, ["split", "true_label"])
        pairs = np.flatnonzero(pc.and_(pc.equal(rows["split"], "val"), rows["true_label"].is_valid()).to_numpy())
        for iteration in reversed(self._store.complete_iterations()) if len(pairs) else ():
            guesses = self._guesses(iteration, pairs)
            wrong = pc.not_equal(guesses.labels, rows["true_label"].take(pairs)).fill_null(False).to_numpy()
            agrees = self._agrees(guesses, pairs)
            overwritten = (wrong & agrees).sum()
            has_evidence = min(overwritten, (~wrong & agrees).sum()) >= _MIN_EVIDENCE
            is_whole = len(self._given) == iteration.images > len(pairs)
            require(
                not (has_evidence or is_whole) or overwritten <= wrong.sum() / 2,
                f"{self._reader.path} would give {counted(overwritten, 'val image')} the label that iteration "
                f"{iteration.number} guessed, so it looks like an export. {_ALL_ROWS}",
            )

    def _guesses(self, source: Iteration | Manifest, pairs: tables.Ids) -> _Guesses:
        ids = self._ids[pairs]
        if isinstance(source, Manifest):
            rows = tables.ById(manifests.open_manifest(self._store, source)).take(ids, ["label", "conf"])
            labels = rows["label"]
        else:
            rows = tables.ById(open_labels(self._store, source)).take(ids, ["label_id", "conf"])
            labels = pc.take(pa.array(self._store.classes(source.classes)), rows["label_id"])
        return _Guesses(self._store.class_changes.aliased(labels), rows["conf"])

    def _agrees(self, guesses: _Guesses, pairs: tables.Ids) -> Mask:
        same: Mask = pc.equal(guesses.labels, self._labels.take(self._places[pairs])).fill_null(False).to_numpy()
        return same

    def _by_row(self, same: Mask) -> Mask:
        rows = np.zeros(len(self._given), bool)
        rows[self._places[same]] = True
        return rows


def _among(path: pa.ChunkedArray, cell: pa.ChunkedArray, paths_then: pa.ChunkedArray, then: pa.ChunkedArray) -> Mask:
    """Return whether each pair of a path and a cell is one of the exported pairs."""
    now = pc.binary_join_element_wise(path, cell.fill_null(""), "\0")
    before = pc.binary_join_element_wise(paths_then, then.fill_null(""), "\0")
    found: Mask = pc.is_in(now, before.combine_chunks()).to_numpy()
    return found
