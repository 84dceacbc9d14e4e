"""What each model last said of the val and test images, so that a report can judge it without running it."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.options.images import Split
from nslabels.store import Store, tables
from nslabels.store.images import Images

SCHEMA = pa.schema({"id": pa.int64(), "label": pa.string(), "conf": pa.float32()})


def keep(store: Store, digest: str, split: str, answers: pa.Table) -> None:
    uri = _uri(store, digest, split)
    with suppress(tables.Conflict):  # then another run has just kept the same model's answers
        tables.replace(uri, answers, tables.find(uri))


def read(store: Store, digest: str, split: str, ids: tables.Ids) -> pa.Table | None:
    """`label` and `conf` for each of `ids`: null where it has not answered."""
    stored = tables.find(_uri(store, digest, split))
    return None if stored is None else tables.ById(stored).take(ids, ["label", "conf"])


def marked(images: Images, digest: str, split: Split) -> pa.Table | None:
    """`id` and `right`, by today's true labels, for the answered images that are still in the split."""
    stored = tables.find(_uri(images.store, digest, split))
    if stored is None:
        return None
    truth = images.with_labels(split)
    rows = stored.to_table().join(truth, "id", join_type="inner").sort_by("id")
    return pa.table({"id": rows["id"], "right": pc.equal(rows["label"], rows["true_label"])}) if len(rows) else None


def _uri(store: Store, digest: str, split: str) -> str:
    return store.uri(f"answers_{split}_{digest[:16]}")
