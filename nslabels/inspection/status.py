"""`status`: what the store holds."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.notebook import NotebookDisplay
from nslabels.options.inspection import StatusOptions
from nslabels.relations import catalog
from nslabels.store import Store, failures
from nslabels.store.images import RETIRED, SPLITS, Images


@dataclass(frozen=True, kw_only=True)
class Status(NotebookDisplay):
    """The tables are the SQL relations of the same names."""

    store: str
    format: int
    images: dict[str, int]  # by split
    labels: int  # images to learn from: the labelled split, and the pool images that people have labelled
    leaks: int  # images kept out of training for having the content of a labelled, val or test image
    near_copies: int
    copies: int
    rejected: int
    retired: int
    failures: int
    classes: pa.Table
    iterations: pa.Table
    manifests: pa.Table
    models: pa.Table
    promoted: str | None  # the model that commands use by default


def status(options: StatusOptions) -> Status:
    """Count the store's images, and list its iterations, manifests and models with their lineage."""
    store = Store.open(options.store)
    images = Images(store)
    promoted = store.promoted_model()
    others = images.unselectable
    counts: dict[str, int] = {split: _count(others["split"], split) for split in SPLITS}
    counts["unlabeled"] += images.count - len(others)
    return Status(
        store=store.path,
        format=store.header.format,
        images=counts,
        labels=len(images.labeled()),
        leaks=_count(others["excluded"], "leak"),
        near_copies=_count(others["excluded"], "near-copy"),
        copies=_count(others["excluded"], "copy"),
        rejected=_count(others["excluded"], "rejected"),
        retired=_count(others["split"], RETIRED),
        failures=len(failures.read(store)),
        classes=catalog.classes(store),
        iterations=catalog.iterations(store),
        manifests=catalog.manifests(store),
        models=catalog.models(store),
        promoted=promoted.name if promoted else None,
    )


def _count(column: pa.ChunkedArray, value: str) -> int:
    return int(pc.sum(pc.equal(column, value), min_count=0).as_py())
