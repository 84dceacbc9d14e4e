"""Each model's latest predictions on the val and test images, so that it can be judged without being run."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from nslabels import fs
from nslabels.options.images import Split
from nslabels.store import Store, tables
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model

SCHEMA = pa.schema({"id": pa.int64(), "label": pa.string(), "conf": pa.float32()})
RELATION = pa.schema(
    {
        "model": pa.string(),
        "split": pa.string(),
        "id": pa.int64(),
        "path": pa.string(),
        "true_label": pa.string(),
        "label": pa.string(),
        "conf": pa.float32(),
        "correct": pa.bool_(),
    }
)
_DIGEST_LENGTH = 16
_TABLE = re.compile(r"answers_(val|test)_(\w+)\.lance")


def keep(store: Store, model: str, digest: str, split: str, rows: pa.Table) -> None:
    """Replace a model's predictions on a split with `rows`, unless the store is read-only."""
    if not store.writable:
        return
    uri = _uri(store, digest, split)
    with suppress(tables.Conflict):  # then another command has just stored the same model's predictions
        tables.replace(uri, rows.append_column("model", pa.repeat(model, len(rows))), tables.find(uri))


def read(store: Store, digest: str, split: str, ids: tables.Ids) -> pa.Table | None:
    """Return `label`, by today's class names, and `conf` for each of `ids`. They are null where there is none."""
    stored = tables.find(_uri(store, digest, split))
    return None if stored is None else _renamed(store, tables.ById(stored).take(ids, ["label", "conf"]))


def with_truth(images: Images, digest: str, split: Split) -> pa.Table | None:
    """Return the predictions for images that are still in the split, with today's `true_label` and `correct`."""
    stored = tables.find(_uri(images.store, digest, split))
    if stored is None:
        return None
    rows = _renamed(images.store, stored.to_table()).join(images.with_labels(split), "id", join_type="inner")
    rows = rows.append_column("correct", pc.equal(rows["label"], rows["true_label"]))
    return rows.sort_by("id") if len(rows) else None


def marked(images: Images, digest: str, split: Split) -> pa.Table | None:
    """Return `id` and `right`, which is `with_truth`'s `correct`."""
    rows = with_truth(images, digest, split)
    return None if rows is None else pa.table({"id": rows["id"], "right": rows["correct"]})


def relation(store: Store) -> pa.Table:
    """Return every model's predictions, as the SQL relation `predictions`."""
    images = Images(store)
    names = {each.teacher_digest[:_DIGEST_LENGTH]: each.teacher for each in store.catalog.all(Iteration)}
    names |= {each.digest[:_DIGEST_LENGTH]: each.name for each in reversed(store.catalog.all(Model))}
    parts = [RELATION.empty_table()]
    for table in filter(None, map(_TABLE.fullmatch, sorted(fs.children(store.path)))):
        split: Split = "val" if table[1] == "val" else "test"
        digest = table[2]
        if (rows := with_truth(images, digest, split)) is None:
            continue
        # A table of format 2 does not name its model.
        name = names.get(digest) or (rows["model"][0].as_py() if "model" in rows.column_names else digest)
        columns = {column: rows[column] for column in rows.column_names} | {
            "model": pa.repeat(name, len(rows)),
            "split": pa.repeat(split, len(rows)),
            "path": images.paths(rows["id"].to_numpy()),
        }
        parts.append(pa.table(columns, schema=RELATION))
    return pa.concat_tables(parts)


def _renamed(store: Store, rows: pa.Table) -> pa.Table:
    aliases = store.class_changes.aliases
    if not aliases:
        return rows
    labels = pa.array([aliases.get(label, label) for label in rows["label"].to_pylist()], pa.string())
    return rows.set_column(rows.column_names.index("label"), "label", labels)


def _uri(store: Store, digest: str, split: str) -> str:
    return store.uri(f"answers_{split}_{digest[:_DIGEST_LENGTH]}")
