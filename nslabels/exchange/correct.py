"""`correct`: people's labels and rejections, from a table."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.decisions import record
from nslabels.errors import counted, listing, require
from nslabels.exchange.matching import Matcher
from nslabels.exchange.round_trip import REJECT_COLUMNS, TRUTH_COLUMN, Comparison, Mask
from nslabels.io import cells, paths
from nslabels.io.labels import LABEL_COLUMNS, read_labels
from nslabels.io.table_reader import LINE, TableReader
from nslabels.options.decisions import CorrectOptions
from nslabels.progress import Reporter
from nslabels.store import Store, decisions, tables
from nslabels.store.connection import Connection, connect
from nslabels.store.images import HELD_OUT, WITH_LABELS, Images
from nslabels.store.revision import Revision, revise

_YES = ["true", "yes", "y", "x", "1", "1.0"]
_NO = ["false", "no", "n", "0", "0.0"]
_STATE = ["id", "hash", "split", "true_label", "human_label", "rejected", "excluded"]

# Copies of an image share one correction, so their rows must agree too.
_CONFLICTS = """
SELECT max(line), arg_max(written, line) || ', or a copy of it, is corrected otherwise at ' || min(line)
FROM matched m JOIN acting USING (line) JOIN images i USING (id)
GROUP BY coalesce(hash, id::VARCHAR) HAVING count(DISTINCT (label, reject)) > 1
"""


@dataclass(frozen=True, kw_only=True)
class Corrected:
    labeled: int
    rejected: int
    withdrawn: int  # images whose earlier corrections were taken back
    unchanged: int  # rows that are blank, unedited, or say what is recorded already
    cleared: int  # near-copies that a person says are none
    batch: int | None  # for `undo`
    dry_run: bool
    notes: list[str]


@dataclass(frozen=True)
class _Changes:
    """These are the images that a table changes."""

    labeled: pa.Table  # with the new `label`
    rejected: pa.Table
    withdrawn: pa.Table
    cleared: pa.Table


def correct(options: CorrectOptions) -> Corrected:
    """Record a table's labels and rejections as one batch of decisions. A bad row records nothing."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    images = Images(store)
    require(images.count, "The store has no images yet. Add some with `nslabels add FOLDER`.")
    reader = TableReader(options.file, paths.COLUMN_NAMES)
    rows = reader.read()
    given = _read_cells(images, reader, rows)
    with connect() as db:
        wanted = _wanted(db, images, reader, rows, given, options, reporter)
    changes = _changes(images, wanted)

    def plan(newest: Images) -> Revision:
        nonlocal changes
        if newest.version != images.version:
            changes = _changes(newest, wanted)
        decided = [
            record.withdrawals_for(newest, _ids(changes.withdrawn), *decisions.CORRECTIONS),
            record.labels_for(newest, _ids(changes.labeled), changes.labeled["label"]),
            record.rejections_for(newest, _ids(changes.rejected)),
            record.clearances_for(newest, _ids(changes.cleared)),
        ]
        return Revision(decided=decided, command="correct")

    parts = (changes.labeled, changes.rejected, changes.withdrawn, changes.cleared)
    batch = revise(store, plan).batch if any(map(len, parts)) and not options.dry_run else None
    _note_held_out(changes, reporter)
    changed = {*np.concatenate([_ids(part) for part in parts]).tolist()}
    return Corrected(
        labeled=len(changes.labeled),
        rejected=len(changes.rejected),
        withdrawn=len(changes.withdrawn),
        unchanged=len(rows) - len(changed),
        cleared=len(changes.cleared),
        batch=batch,
        dry_run=options.dry_run,
        notes=reporter.notes,
    )


def _read_cells(images: Images, reader: TableReader, rows: pa.Table) -> pa.Table:
    """Return each row's `path` as written, its `label`, and its `reject` as true, false or null, in text."""
    label = reader.choose(None, LABEL_COLUMNS, "a rename")
    reject = reader.choose(None, REJECT_COLUMNS, "a rename")
    require(
        label or reject or TRUTH_COLUMN in reader.columns,
        f"{reader.path} needs a column `label` or `reject`. It has: {listing(reader.columns)}.",
    )
    answers = pc.utf8_lower(cells.text(rows[reject])) if reject else pa.nulls(len(rows), pa.string())
    unclear = ~pc.is_in(answers, pa.array([*_YES, *_NO, None])).to_numpy(zero_copy_only=False)
    reader.refuse(rows, unclear, "reject is {}", "Write true or false, or leave it empty.", answers)

    return pa.table(
        {
            "path": reader.required_text(rows, reader.key),
            "label": _classes_in(images, reader, rows, label) if label else pa.nulls(len(rows), pa.string()),
            "reject": pc.if_else(answers.is_valid(), pc.is_in(answers, pa.array(_YES)), None).cast(pa.string()),
        }
    )


def _classes_in(images: Images, reader: TableReader, rows: pa.Table, column: str) -> pa.Array:
    known = images.declared_classes()
    is_nested = pa.types.is_nested(rows[column].type)
    if is_nested or not set(cells.text(rows[column]).unique().drop_null().to_pylist()).issubset(known):
        known = images.classes()
    changes = images.store.class_changes
    return pa.array(read_labels(reader, rows, column, known=[*known, *changes.aliases, *changes.dropped]), pa.string())


def _edited_truths(images: Images, reader: TableReader, rows: pa.Table, comparison: Comparison) -> pa.Array:
    """Return the class that a person has put in each row's `true_label`, or null."""
    # An unedited cell need not be a class, as a pool folder's name is not. An edited one may only be spelt otherwise.
    differs = comparison.edited_truths(cells.text(rows[TRUTH_COLUMN]))
    classes = _classes_in(images, reader, rows.filter(differs), TRUTH_COLUMN)
    truths = classes.take(pa.array(differs.cumsum() - 1, mask=~differs))
    return pc.if_else(comparison.edited_truths(pa.chunked_array([truths])), truths, None)


def _wanted(
    db: Connection,
    images: Images,
    reader: TableReader,
    rows: pa.Table,
    given: pa.Table,
    options: CorrectOptions,
    reporter: Reporter,
) -> pa.Table:
    """Return what the person asks for: `id`, `label`, `reject`, and whether the row `had_label` that is not theirs."""
    matcher = Matcher(db, images, reader, options.root, only=given["path"])
    matcher.add(rows, {"row": np.arange(len(rows))})
    matcher.match()
    has_label = given["label"].is_valid().to_numpy()
    has_answer = given["reject"].is_valid().to_numpy()
    rejects = pc.equal(given["reject"], "true").fill_null(False).to_numpy()
    skipped: Mask = np.zeros(len(rows), bool)
    is_theirs = has_label
    pairs = db.sql("SELECT row, id FROM given JOIN every_image USING (path)").to_arrow_table()
    comparison = Comparison(images, reader, rows, given, pairs)
    unedited = None if options.all_rows else comparison.unedited()
    if unedited:
        skipped = unedited.label & unedited.reject
        is_theirs = has_label & ~unedited.label
    labels = pc.if_else(is_theirs, given["label"], None)
    # In a person's own table, `true_label` beside `label` is only there to be seen.
    if TRUTH_COLUMN in reader.columns and (unedited or not has_label.any()):
        labels = pc.coalesce(labels, _edited_truths(images, reader, rows, comparison))
        is_theirs = labels.is_valid().to_numpy()
        skipped &= ~is_theirs
    if count := int((skipped & has_label).sum()):
        reporter.note(
            f"{counted(count, 'row', 'are')} as nslabels exported them, so nothing changes there. If a person "
            "has checked those too, "
            "pass --all-rows."
        )

    labels = pc.if_else(rejects, None, labels)
    known = record.known_classes(images, labels.unique().drop_null().to_pylist())
    today = pa.array(known.values(), pa.string()).take(pc.index_in(labels, pa.array(known.keys(), pa.string())))
    if (unknown := pc.and_(labels.is_valid(), today.is_null()).to_numpy(zero_copy_only=False)).any():
        hint = f"{record.class_hint(images)} To leave an image out, put true in a column `reject`."
        reader.refuse(rows, unknown, "unknown class {}", hint, labels)

    asked = pa.table({"line": rows[LINE], "label": today, "reject": rejects, "had_label": has_label & ~is_theirs})
    db.register("acting", asked.filter(~skipped & (is_theirs | has_answer)))
    db.register("skipped", asked.filter(skipped))
    hint = "Give paths as `images` has them, or name their folder with --root."
    matcher.refuse_unknown(hint, "line NOT IN (SELECT line FROM skipped)")
    matcher.refuse(_CONFLICTS, "Keep one of the rows.")
    db.register("answered", pa.table({"line": rows[LINE], "says_keep": has_answer & ~rejects}))
    return db.sql("""
        SELECT id, any_value(label) AS label, bool_or(reject) AS reject, bool_or(had_label) AS had_label,
               bool_and(says_keep) AS says_keep
        FROM matched JOIN acting USING (line) JOIN answered USING (line) GROUP BY id ORDER BY id""").to_arrow_table()


def _changes(images: Images, wanted: pa.Table) -> _Changes:
    """Return which of the wanted decisions say something new."""
    rows = images.by_id.take(_ids(wanted), _STATE)
    for name in wanted.column_names[1:]:
        rows = rows.append_column(name, wanted[name])
    is_rejected = pc.coalesce(pc.field("rejected"), False)
    truth = pc.if_else(pc.field("split").isin(WITH_LABELS), pc.field("true_label"), pc.field("human_label"))
    differs = pc.coalesce(pc.field("label") != truth, True) | is_rejected
    is_corrected = pc.field("rejected").is_valid()
    takes_back = pc.field("label").is_null() & ~pc.field("reject") & (is_rejected | ~pc.field("had_label"))
    # `reject` false may be just a form's default, so it clears near-copies only in a table that is about nothing else.
    asks_to_clear = pc.field("says_keep") & (pc.field("excluded") == "near-copy")
    cleared = rows if len(rows.filter(asks_to_clear)) == len(rows) else rows.slice(0, 0)
    return _Changes(
        labeled=rows.filter(pc.field("label").is_valid() & differs),
        rejected=rows.filter(pc.field("reject") & ~is_rejected),
        withdrawn=rows.filter(takes_back & is_corrected & (not len(cleared))),
        cleared=cleared,
    )


def _ids(rows: pa.Table) -> tables.Ids:
    ids: tables.Ids = rows["id"].to_numpy()
    return ids


def _note_held_out(changes: _Changes, reporter: Reporter) -> None:
    splits = Counter(split for part in (changes.labeled, changes.rejected) for split in part["split"].to_pylist())
    if held := [f"{splits[split]:,} {split}" for split in HELD_OUT if splits[split]]:
        reporter.note(f"This changes {' and '.join(held)} images, so scores from before and after are not comparable.")
