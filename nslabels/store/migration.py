"""Bringing the `images` table of format 1 or 2 to format 3, which keeps decisions apart from what sources say."""

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store import decisions, tables
from nslabels.store.images import GONE, HIDDEN, RETIRED, WITH_LABELS, Images, search_keys
from nslabels.store.log_state import LogState


def migrate(images: Images) -> None:
    """Write the decisions to the log, and the table again with its hidden columns. No other column changes.

    Pinned versions stay as they are. Until the one commit to `images`, the store reads as it did.
    """
    images.store.upgrade()
    state = LogState()
    found = decisions.from_columns(images)
    if len(found):
        numbers = decisions.append(images, found, "")["batch"]
        state = LogState(batch=numbers[-1].as_py(), abandoned=list(range(1, numbers[0].as_py())))
    overwritten = _overwritten_labels(images)
    schema = pa.schema([*images.schema, *HIDDEN]).with_metadata(state.metadata())
    fragments = []
    for fragment in images.table.get_fragments():
        tables.require_intact(images.uri, images.table, [fragment.metadata])
        rows = fragment.to_table()
        split = pc.if_else(pc.equal(rows["split"], GONE), rows["last_split"], rows["split"]).fill_null("unlabeled")
        earlier = overwritten["true_label"].take(pc.index_in(rows["id"], overwritten["id"]))
        hidden = [
            pc.if_else(pc.equal(split, RETIRED), "unlabeled", split),
            pc.coalesce(earlier, rows["true_label"]),
            rows["near_copy_of"],
            search_keys(rows["path"]),
            search_keys(rows["hash"]),
        ]
        fragments += tables.write(images.uri, pa.table([*rows.columns, *hidden], schema=schema))
    tables.commit(images.uri, fragments, schema, images.table)


def _overwritten_labels(images: Images) -> pa.Table:
    """Return `id` and the source's `true_label` of corrected images, where an earlier version still has it."""
    found = images.read(["true_label"], "false")
    waiting = images.ids(f"human_label IS NOT NULL AND split IN {WITH_LABELS}")
    tables.drop_empty_commit(images.uri)
    for version in sorted((each["version"] for each in images.table.versions()), reverse=True):
        if not len(waiting):
            break
        rows = Images(images.store, version).by_id.take(waiting, ["id", "true_label", "corrected_at"])
        uncorrected = pc.and_(rows["id"].is_valid(), rows["corrected_at"].is_null())
        found = pa.concat_tables([found, rows.filter(uncorrected).select(["id", "true_label"])])
        waiting = waiting[rows["corrected_at"].is_valid().to_numpy()]
    return found
