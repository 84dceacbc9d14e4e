"""`import`: another model's predictions become an iteration."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import counted, listing, require
from nslabels.exchange.matching import Matcher
from nslabels.io import cells, paths
from nslabels.io.class_files import read_classes
from nslabels.io.labels import LABEL_COLUMNS, LabelError, resolve_labels
from nslabels.io.table_reader import TableReader
from nslabels.limits import check_classes
from nslabels.options.base import Location
from nslabels.options.exchange import ImportOptions
from nslabels.progress import Reporter
from nslabels.sources.lazy import add_unread
from nslabels.store import Store, tables
from nslabels.store.class_changes import ClassChanges
from nslabels.store.connection import Connection, connect, working_memory
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import LabelWriter, SoftLabels, class_index_map, plan_iteration, rest_share

# Beside one of these, `label` is the truth.
_PREDICTED = ("prediction", "predicted_label", "predicted_class", "predicted", "pred_label", "pred")
_ADDED_AT_ONCE = 1 << 19  # rows in a commit


@dataclass(frozen=True, kw_only=True)
class Imported:
    iteration: int
    teacher: str
    images: int
    added: int  # registered unread
    skipped: int  # rows for images that are neither in the pool nor in val
    classes: int
    top_k: int
    notes: list[str]


def import_(options: ImportOptions) -> Imported:
    """Store any model's predictions as the next iteration. The whole file is checked before anything is written."""
    top_k = options.top_k
    store = Store(options.store) if options.add_missing else Store.open(options.store)
    reporter = Reporter(options.progress)
    reader = TableReader(options.file, paths.COLUMN_NAMES)
    images = Images(store)
    probs = reader.choose(None, ("probs", "probabilities"), "a rename")
    label = reader.choose(None, _PREDICTED, "a rename") or reader.choose(None, LABEL_COLUMNS, "a rename")
    conf = reader.choose(None, ("conf", "confidence", "score", "probability"), "a rename")
    if probs and (options.classes is not None or not (label and conf)):
        require(
            options.classes, f"{reader.path} has {probs}: name their classes, one on each line, with --classes FILE."
        )
        columns = [probs]
    else:
        require(
            label and conf, f"{reader.path} needs `probs`, or `label` and `conf`. It has: {listing(reader.columns)}."
        )
        columns = [str(label), str(conf)]
        top_k = 1
    names = _class_list(images, reader, columns[0], options.classes)
    images.require_classes(
        names, f"The file {options.classes}", "Use the labelled images' class names, or another --store."
    )
    top_k = min(top_k, len(names))

    with connect(memory_limit=working_memory()) as db:
        matcher = Matcher(db, images, reader, options.root)
        count = 0
        for rows in reader.batches([reader.key, *columns], len(names) if len(columns) == 1 else 4):
            if len(columns) == 1:
                values = from_probs(reader, rows, columns[0], len(names), top_k)
            else:
                values = from_labels(reader, rows, columns, names, store.class_changes, bool(options.classes))
            matcher.add(rows, values)
            count += len(rows)
            reporter.advance("Checking", count, None)
        unknown = matcher.match()
        _check(db, matcher, unknown, options.add_missing)
        db.execute(f"CREATE TABLE known AS SELECT id, line FROM matched WHERE {TO_LABEL}")
        if unknown:
            _add_missing(db, store, reporter)
        planned = plan_iteration(Images(store), names, teacher=options.teacher or reader.path.name, top_k=top_k)
        writer = LabelWriter(store, planned, names)
        _write(db, writer, top_k)
    require(not writer.empty, f"No row of {reader.path} is for a pool or val image, so there is nothing to import.")
    iteration = writer.finish()
    reporter.advance("Checking", count, count)

    if skipped := count - iteration.images:
        reporter.note(
            f"{counted(skipped, 'row', 'are')} for images that are neither in the pool nor in val. "
            "Such rows are skipped."
        )
    if without := Images(store).table.count_rows(TO_LABEL) - iteration.images:
        reporter.note(f"{counted(without, 'pool or val image', 'have')} no row in {reader.path.name}, and so no label.")
    return Imported(
        iteration=iteration.number,
        teacher=iteration.teacher,
        images=iteration.images,
        added=unknown,
        skipped=skipped,
        classes=len(names),
        top_k=top_k,
        notes=reporter.notes,
    )


def _class_list(images: Images, reader: TableReader, column: str, file: Location | None) -> list[str]:
    """Return the iteration's classes: the file's, else the labelled split's, else the labels that occur."""
    changes = images.store.class_changes
    if file:
        return changes.renamed(read_classes(file))
    if len(images.with_labels("labeled")):
        return sorted({*images.class_counts(), *changes.added})
    names = {*(changes.aliases.get(name, name) for name in _labels_in(reader, column)), *images.class_counts()}
    require(len(names) > 1, f"{reader.path} has only the label {listing(names)}. Name all the classes with --classes.")
    return sorted(names)


def _resolved(reader: TableReader, rows: pa.Table, column: str, known: list[str]) -> tuple[list[str], NDArray[Any]]:
    """Return the classes that a column's distinct values mean, and each row's place among them."""
    texts = reader.required_text(rows, column)
    written = texts.combine_chunks().dictionary_encode()
    values = written.dictionary.to_pylist()
    places = written.indices.to_numpy()
    try:
        resolved = resolve_labels(values, known=known)
    except LabelError as error:
        reader.refuse(rows, places == values.index(error.value), error.problem, error.hint)
        raise
    missing = np.array([resolved[value] is None for value in values])
    reader.refuse(rows, missing[places], f"{column} is {{}}", "Give it a class, or remove the row.", texts)
    return [str(resolved[value]) for value in values], places


def _labels_in(reader: TableReader, column: str) -> list[str]:
    names: set[str] = set()
    for rows in reader.batches([column], 4):
        names.update(_resolved(reader, rows, column, [])[0])
        check_classes(len(names), str(reader.path))
    return sorted(names)


def _check(db: Connection, matcher: Matcher, unknown: int, add_missing: bool) -> None:
    if unknown and not add_missing:
        matcher.refuse_unknown("Add the images first, name their folder with --root, or pass --add-missing.")
    matcher.refuse(
        """SELECT max(line), any_value(written) || ' has a prediction already, at ' || min(line)
           FROM given WHERE hash(path) IN (SELECT hash(path) FROM given GROUP BY ALL HAVING count(*) > 1)
           GROUP BY path HAVING count(*) > 1""",
        "Give each image one row.",
    )
    if unknown:
        matcher.refuse(
            r"""SELECT line, written || ' is not a file on this machine' FROM matched
                WHERE id IS NULL AND regexp_matches(written, '^(\w+://|[A-Za-z]:[\\/])') AND written NOT LIKE 's3:%'""",
            "Give paths that can be opened here.",
        )


def _add_missing(db: Connection, store: Store, reporter: Reporter) -> None:
    """Add the unknown paths to the pool in the file's order, and to `known`."""
    db.execute("CREATE TABLE missing AS SELECT line, path FROM matched WHERE id IS NULL ORDER BY line")
    folder = paths.common_folder(pa.array(db.sql("SELECT min(path), max(path) FROM missing").fetchall()[0]))
    batches = db.sql("SELECT path FROM missing").to_arrow_reader(_ADDED_AT_ONCE)
    first_id = add_unread(store, folder, (batch["path"] for batch in batches), reporter)
    db.execute(f"INSERT INTO known SELECT {first_id} + rowid, line FROM missing; DROP TABLE missing")


def _write(db: Connection, writer: LabelWriter, top_k: int) -> None:
    ordered = db.sql("SELECT id, top_ids, top_probs, margin, entropy FROM given JOIN known USING (line) ORDER BY id")
    for batch in filter(len, ordered.to_arrow_reader(max(1, tables.FRAGMENT_ROWS // top_k))):
        ids, top_ids, top_probs, margin, entropy = batch.columns
        lists = (tables.matrix(top_ids), tables.matrix(top_probs))
        writer.add(SoftLabels(ids.to_numpy(), *lists, margin.to_numpy(), entropy.to_numpy()))
        if writer.due:
            writer.commit()


_SUM_TOLERANCE = 0.02  # lets probabilities be rounded to a few digits, or be in half precision
Columns = dict[str, Any]  # top_ids, top_probs, margin, entropy


def from_probs(reader: TableReader, rows: pa.Table, column: str, classes: int, top_k: int) -> Columns:
    """Return soft labels from a column that has a probability for each class."""
    lists = rows[column].combine_chunks()
    if not hasattr(lists, "value_lengths"):
        lists = _split(cells.text(rows[column]).combine_chunks())
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    hint = "Give one probability for each line of --classes."
    reader.refuse(rows, lengths != classes, f"{{}} probabilities for {counted(classes, 'class')}", hint, lengths)

    probs = cells.fractions(pa.chunked_array([lists.flatten()])).reshape(-1, classes)
    hint = "Give probabilities, not logits or scores: apply a softmax."
    reader.refuse(rows, ~np.isfinite(probs).all(1), "a probability is not a finite number", "Mend or remove the row.")
    reader.refuse(rows, (probs < 0).any(1), "a probability is negative", hint)
    sums = probs.sum(1)
    reader.refuse(rows, abs(sums - 1) > _SUM_TOLERANCE, "the probabilities sum to {}, not 1", hint, sums.round(4))
    # Rows that are right already keep their exact values, and so their ties.
    probs = np.where(abs(sums - 1)[:, None] > 1e-5, probs / sums[:, None], probs).clip(max=1)

    kept = max(top_k, 2)
    ids = np.sort(np.argpartition(-probs, kept - 1, axis=1)[:, :kept], axis=1)
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(probs, ids, 1), axis=1, stable=True), 1)
    top = np.take_along_axis(probs, ids, 1)
    return _columns(ids[:, :top_k], top[:, :top_k], top[:, 0] - top[:, 1], _entropy(probs).sum(1))


def from_labels(
    reader: TableReader, rows: pa.Table, columns: list[str], classes: list[str], changes: ClassChanges, numbered: bool
) -> Columns:
    """Return soft labels from a label and a confidence. With `numbered`, labels may be positions in `classes`."""
    label, conf = columns
    names, places = _resolved(reader, rows, label, [*classes, *changes.aliases])
    known = class_index_map(names, classes)
    known = np.where(known < 0, class_index_map([changes.aliases.get(name, name) for name in names], classes), known)
    if numbered and (known < 0).all():
        known = class_index_map(names, [str(number) for number in range(len(classes))])
    ids = known[places]
    reader.refuse(rows, ids < 0, "unknown class {}", f"The classes are: {listing(classes)}.", rows[label])

    top = cells.fractions(rows[conf])[:, None]
    bad = ~((top >= 0) & (top <= 1))[:, 0]
    reader.refuse(rows, bad, f"{conf} is {{}}", "It must be a number from 0 to 1.", rows[conf])
    rest = rest_share(top, len(classes))
    entropy = _entropy(top) + (len(classes) - 1) * _entropy(rest)
    return _columns(ids[:, None], top, (top - rest).clip(0)[:, 0], entropy[:, 0])


def _split(texts: pa.Array) -> pa.Array:
    """Split lists as JSON or NumPy print them, or at semicolons, in which case a comma is a decimal point."""
    bare = pc.utf8_trim(texts, "[]() \n")
    by_semicolon = pc.split_pattern_regex(bare, r"\s*;\s*")
    return pc.if_else(pc.match_substring(bare, ";"), by_semicolon, pc.split_pattern_regex(bare, r"[,\s]+"))


def _entropy(probs: NDArray[Any]) -> NDArray[Any]:
    terms: NDArray[Any] = -probs * np.log(probs.clip(1e-300))
    return terms


def _columns(ids: NDArray[Any], probs: NDArray[Any], margin: NDArray[Any], entropy: NDArray[Any]) -> Columns:
    return {
        "top_ids": tables.list_column(ids.astype(np.int32)),
        "top_probs": tables.list_column(probs.astype(np.float32)),
        "margin": margin.astype(np.float32),
        "entropy": entropy.astype(np.float32),
    }
