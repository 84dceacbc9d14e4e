"""Reading the labels that people have given to pool images."""

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.store.images import Images
from nslabels.store.labels import translation


def human_labels(images: Images, classes: list[str]) -> pa.Table:
    """`id` and `label_id`, in id order. A class that is not in `classes` is -1."""
    rows = images.read(["human_label", "split"], "human_label IS NOT NULL").filter(pc.field("split") == "unlabeled")
    label_ids = translation(rows["human_label"].to_pylist(), classes)
    return pa.table({"id": rows["id"], "label_id": pa.array(label_ids, pa.int32())})
