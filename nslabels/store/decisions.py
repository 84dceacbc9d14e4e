"""The `decisions` table: an append-only log of what people have decided about pictures and classes.

A decision is about a content hash, so it covers copies and survives a rename. It is in force until an `undo` row names
it. One command's decisions are a batch.
"""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import require
from nslabels.store import tables
from nslabels.store.class_changes import ClassChanges
from nslabels.store.images import GONE, HELD_OUT, RETIRED, TRAINABLE, Images, search_keys
from nslabels.store.row_updates import conform

# The values of `action`.
LABEL = "label"  # of these two, the later one stands
REJECT = "reject"
HOLD_OUT = "hold-out"  # `value` is val or test
RETIRE = "retire"
NOT_A_COPY = "not-a-copy"  # `value` is the hash of the held-out image that it only looks like
ADD_CLASS = "add-class"  # in these four, `label` is the class, and `value` what it becomes
RENAME_CLASS = "rename-class"
MERGE_CLASS = "merge-class"
DROP_CLASS = "drop-class"
UNDO = "undo"
CORRECTIONS = (LABEL, REJECT)
CLASS_ACTIONS = (ADD_CLASS, RENAME_CLASS, MERGE_CLASS, DROP_CLASS)

SCHEMA = pa.schema(
    {
        "decision": pa.int64(),  # counts from 1
        "batch": pa.int64(),
        "created": pa.timestamp("us"),
        "command": pa.string(),
        "action": pa.string(),
        "id": pa.int64(),  # the image that was named
        "hash": pa.string(),  # null if that had not been read, and so is found by its id
        "label": pa.string(),  # by the class's name at the time
        "value": pa.string(),
        "origin": pa.int64(),  # itself, or the decision that it repeats for a re-saved file or after an undo
        "undoes": pa.int64(),
        "thumbnail": pa.binary(),  # of a labelled picture, to recognise it when its file is saved again
        "hash_key": pa.int32(),
    }
)
_NO_IMAGE = -1  # a class decision's `id`: a column without nulls is faster to search


def new(action: str | pa.ChunkedArray, rows: pa.Table | None = None, **columns: object) -> pa.Table:
    """Return decisions to record: one for each of `rows`, which have `id` and `hash`, or else one about a class."""
    about = pa.table({"id": [_NO_IMAGE]}) if rows is None else rows.select(["id", "hash"])
    for name, value in {"action": action, **columns}.items():
        is_column = isinstance(value, pa.Array | pa.ChunkedArray)
        about = about.append_column(name, value if is_column else pa.repeat(value, len(about)))
    return conform(about, SCHEMA)


def undoing(decisions: pa.Table) -> pa.Table:
    """Return the rows that take these recorded decisions back."""
    return new(UNDO, decisions, undoes=decisions["decision"])


def repeating(decisions: pa.Table) -> pa.Table:
    """Return recorded decisions as new ones, which rank as the originals do."""
    return conform(decisions.drop_columns(["decision", "batch", "command"]), SCHEMA)


def append(images: Images, decisions: pa.Table, command: str) -> pa.Table:
    """Write a batch and return it as it is stored. It counts only once `revision` has committed it to `images`."""
    uri = images.store.uri("decisions")
    log = open_log(images) if images.log.batch else tables.find(uri)
    if log is None:
        rows = _numbered(decisions, command, 0, 0)
    else:
        rows = _numbered(decisions, command, log.count_rows(), _last_batch(log))
    tables.append(uri, rows, log)
    return rows


def _numbered(decisions: pa.Table, command: str, last_decision: int, last_batch: int) -> pa.Table:
    numbers = pa.array(np.arange(len(decisions)) + last_decision + 1)
    now = pa.scalar(datetime.now(UTC).replace(tzinfo=None), pa.timestamp("us"))
    filled = {
        "decision": numbers,
        # The decisions of an older format come as several batches, numbered from 1.
        "batch": pc.add(decisions["batch"].fill_null(1), last_batch),
        "created": decisions["created"].fill_null(now),
        "command": decisions["command"].fill_null(command),
        "origin": pc.coalesce(decisions["origin"], numbers),
        "hash_key": search_keys(decisions["hash"]),
    }
    return pa.table({name: filled.get(name, decisions[name]) for name in SCHEMA.names}, schema=SCHEMA)


def read(images: Images, wanted: dict[str, pa.Array] | None = None) -> pa.Table:
    """Return the log as it was for `images`: all of it, or the rows in which any column has a `wanted` value."""
    if not images.log.batch or (wanted is not None and not any(map(len, wanted.values()))):
        return SCHEMA.empty_table()
    log = open_log(images)
    rows = log.to_table() if wanted is None else tables.take(log, tables.positions_of(log, wanted), SCHEMA.names)
    abandoned = pc.field("batch").isin(pa.array(images.log.abandoned, pa.int64()))
    return rows.filter((pc.field("batch") <= images.log.batch) & ~abandoned).replace_schema_metadata()


def open_log(images: Images) -> tables.Table:
    """Open the log, which must have all that `images` reflects. Deriving from less would release held-out images."""
    uri = images.store.uri("decisions")
    log = tables.get(uri)
    require(_last_batch(log) >= images.log.batch, f"{uri} is older than the rest of the store. Restore the newest.")
    return log


def _last_batch(log: tables.Table) -> int:
    return int(log.take([log.count_rows() - 1], columns=["batch"])["batch"][0].as_py())


def about(images: Images, rows: pa.Table) -> pa.Table:
    """Return the log's rows about the contents of `rows`, which have `id` and `hash` and should include all copies."""
    if not images.log.batch:
        return SCHEMA.empty_table()
    ids = rows["id"].combine_chunks()
    hashes = rows["hash"].drop_null().unique()
    found = read(images, {"id": ids, "hash_key": search_keys(hashes)})
    return found.filter(pc.field("id").isin(ids) | pc.field("hash").isin(hashes))


def with_actions(images: Images, *actions: str) -> pa.Table:
    """Return the log's rows with these actions, and all that undo anything."""
    return read(images, {"action": pa.array([*actions, UNDO])})


def in_force(rows: pa.Table, *actions: str) -> pa.Table:
    """Return the decisions among `rows` that no row of them undoes: all, or those with one of `actions`."""
    kind = pc.field("action").isin(actions) if actions else pc.field("action") != UNDO
    return rows.filter(kind & ~pc.field("decision").isin(rows["undoes"].drop_null().combine_chunks()))


def class_changes(rows: pa.Table) -> ClassChanges:
    """Return the outcome of the class decisions among `rows`, in the order that they were made."""
    made = {row["decision"]: row for row in rows.filter(pc.field("action").isin(CLASS_ACTIONS)).to_pylist()}
    undos = rows.filter(pc.field("undoes").isin(pa.array(made.keys(), pa.int64()))).to_pylist()
    undone = {row["undoes"] for row in undos}
    changes = ClassChanges()
    merges = 0
    for row in sorted([*made.values(), *undos], key=lambda row: row["decision"]):
        decision = made[row["undoes"] or row["decision"]]
        action = decision["action"]
        merges += action == MERGE_CLASS
        # Labels and models may have used a new name before it was undone, so that is a rename back.
        if action == RENAME_CLASS and row["action"] == UNDO:
            changes = changes.with_alias(decision["value"], decision["label"])
        elif action == RENAME_CLASS:
            changes = changes.with_alias(decision["label"], decision["value"])
        elif decision["decision"] in undone:
            continue
        elif action == MERGE_CLASS:
            changes = changes.with_alias(decision["label"], decision["value"])
        elif action == ADD_CLASS:
            changes = changes.with_class(decision["label"])
        else:
            changes = changes.without_class(decision["label"])
    return replace(changes, merges=merges)


def from_columns(images: Images) -> pa.Table:
    """Return the decisions that formats 1 and 2 kept in the columns of `images`, as numbered batches."""
    held = _set_aside(images, HELD_OUT, unless=TRAINABLE)
    retired = _set_aside(images, (RETIRED,), unless="selectable")
    batches: list[pa.Table] = []
    if len(held):
        batches.append(new(HOLD_OUT, held, value=held["place"], command="add", batch=1))
    if len(retired):
        batches.append(new(RETIRE, retired, command="retire", batch=len(batches) + 1))

    corrected = images.read(["hash", "human_label", "corrected_at"], "human_label IS NOT NULL OR rejected")
    corrected = corrected.sort_by("corrected_at")
    labels = corrected["human_label"]
    times = corrected["corrected_at"]  # each `correct` gave all its rows one time
    numbers = pc.add(pc.index_in(times, times.unique()), len(batches) + 1)
    actions = pc.if_else(labels.is_valid(), LABEL, REJECT)
    batches.append(new(actions, corrected, label=labels, created=times, command="correct", batch=numbers))
    return pa.concat_tables(batches)


def _set_aside(images: Images, splits: tuple[str, ...], unless: str) -> pa.Table:
    """Return the images in `splits`, with those whose files left there `unless` their content is in use again."""
    among = ", ".join(f"'{split}'" for split in splits)
    rows = images.read(["hash", "split", "last_split"], f"split IN ({among}) OR last_split IN ({among})")
    gone = pc.equal(rows["split"], GONE)
    rows = rows.append_column("place", pc.if_else(gone, rows["last_split"], rows["split"]))
    if pc.any(gone).as_py():
        in_use = pc.is_in(rows["hash"], images.read(["hash"], unless)["hash"].combine_chunks())
        rows = rows.filter(pc.invert(pc.and_(gone, in_use)))
    return rows.filter(pc.field("place").isin(splits))


def as_migrated(images: Images) -> pa.Table:
    """Return the log that the first write will give a store of format 1 or 2."""
    return _numbered(from_columns(images), "", 0, 0)


def relation(images: Images, subjects: pa.Table | None = None) -> pa.Table:
    """Return the SQL relation `decisions`, or its rows about `subjects`, which have `id` and `hash`."""
    if images.has_log:
        rows = read(images) if subjects is None else about(images, subjects)
    else:
        rows = as_migrated(images)
        rows = rows if subjects is None else rows.filter(pc.field("id").isin(subjects["id"].combine_chunks()))
    columns = {name: rows[name] for name in ("decision", "batch", "created", "command", "action")}
    columns["id"] = pc.if_else(pc.equal(rows["id"], _NO_IMAGE), None, rows["id"])
    columns["path"] = images.paths(rows["id"].to_numpy()) if len(rows) else pa.nulls(0, pa.string())
    columns |= {name: rows[name] for name in ("hash", "label", "value", "undoes")}
    columns["undone"] = pc.is_in(rows["decision"], rows["undoes"].drop_null().combine_chunks())
    return pa.table(columns)
