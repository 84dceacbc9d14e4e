"""The table versions that a store should have. `verify` checks each of them, and `gc` removes none."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from nslabels import fs
from nslabels.store import Store, embeddings, inventory, tables
from nslabels.store.features import Features
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest, Model, Root

# The tables that are the only record of what they hold. With one of them lost, nothing shows what else is in use.
PRIMARY = ("catalog", "images", "decisions")
# A table with one of these names is in use only if a record, or an image, names it.
NAMED_BY_RECORD = re.compile(r"(labels|embeddings)_\d+|(manifest|blobs)_[0-9a-f]{12}|features_[0-9a-f]{16}")
# Those that a store from before the inventory may have, besides the above.
_UNRECORDED = re.compile(r"catalog|images|failures|answers_\w+|crops_[0-9a-f]{16}")


@dataclass(frozen=True)
class Expected:
    what: str  # as users know it
    table: str
    version: int | None = None  # None for the newest


def standing_tables(store: Store) -> list[str]:
    """Return the tables that no record names, whether or not they are still there. The user's own are left out."""
    noted = inventory.noted_tables(store.path)
    names = {name for name in noted if not NAMED_BY_RECORD.fullmatch(name)}
    folders = (name.removesuffix(".lance") for name in fs.children(store.path) if name.endswith(".lance"))
    # A folder whose first commit never came is not yet a table.
    names |= {name for name in folders if _UNRECORDED.fullmatch(name) and fs.is_folder(f"{store.uri(name)}/_versions")}
    if "catalog" not in noted and store.catalog.all(Root):  # there is no inventory to go by
        names.add("images")
    return sorted(names)


def expected_tables(store: Store) -> Iterator[Expected]:
    """Yield every table version in use, but for the `blob_tables`. Only the catalogue is read."""
    catalog = store.catalog
    for name in standing_tables(store):
        yield Expected(name, name)
    for iteration in store.complete_iterations():
        what = f"iteration {iteration.number}"
        yield Expected(what, iteration.table, iteration.version)
        yield Expected("images", "images", iteration.images_version)
        if iteration.embeddings:
            yield Expected(what, embeddings.table_name(iteration))
    for manifest in catalog.all(Manifest):
        what = f"manifest {manifest.number}"
        if manifest.has_ids:
            yield Expected(what, manifest.table, manifest.version)
            yield Expected("images", "images", manifest.images_version)
        if not manifest.removed:
            yield Expected(what, catalog.get(Iteration, manifest.iteration).table, manifest.labels_version)
    for model in catalog.all(Model):
        yield Expected("images", "images", model.images_version)
    for record in catalog.all(Features):
        if record.table:
            yield Expected(f"features of {record.backbone}", record.table)


def blob_tables(images: Images) -> list[str]:
    """Return the tables that hold the bytes of images from archives and datasets."""
    return sorted(images.read(["blobs"], "blobs IS NOT NULL")["blobs"].unique().to_pylist())


def lacks_last_commit(store: Store, name: str) -> bool:
    """Return whether a table once had a newer version than it has, as after a partial copy or a power cut."""
    hint = f"{store.uri(name)}/_versions/latest_version_hint.json"  # which Lance writes after each commit
    try:
        hinted = int(json.loads(fs.read(hint))["version"])
    except (OSError, ValueError, KeyError):
        return False
    table = tables.find(store.uri(name))
    return table is not None and table.version < hinted
