"""The store: Lance tables in one folder, here or on S3, which `lancedb.connect` opens as a database."""

import os
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nslabels import fs
from nslabels.errors import NslabelsError, listing, require
from nslabels.options.base import Location
from nslabels.store.catalog import Catalog
from nslabels.store.class_changes import ClassChanges
from nslabels.store.records import ClassList, Header, Iteration, Manifest, Model

FORMAT = 2


def location_of(location: Location | None) -> str:
    """`location`, else `$NSLABELS_STORE`, else `./nslabels.db`."""
    place = fs.resolve(location or os.environ.get("NSLABELS_STORE") or "nslabels.db")
    if fs.is_remote(place):
        fs.require_bucket(place)
    return place


class Store:
    """A handle on a store, which may not exist yet: nothing is written before `create`."""

    def __init__(self, location: Location | None = None) -> None:
        self.path = location_of(location)
        require(not fs.is_file(self.path), f"{self.path} is a file, not a store. Name a folder with --store.")
        self.catalog = Catalog(self.uri("catalog"))
        if self.exists and self.header.format > FORMAT:
            raise NslabelsError(
                f"{self.path} has format {self.header.format}, and this nslabels reads up to {FORMAT}. "
                "Upgrade nslabels."
            )

    @classmethod
    def open(cls, location: Location | None = None) -> "Store":
        store = cls(location)
        require(
            store.exists,
            f"There is no store at {store.path}. Start one with `nslabels add FOLDER`, or name yours with --store.",
        )
        return store

    @property
    def exists(self) -> bool:
        return bool(self.catalog.all(Header))

    @property
    def header(self) -> Header:
        return self.catalog.all(Header)[0]

    @property
    def writable(self) -> bool:
        """Whether this user may write here. A bucket can't be asked without writing to it, so it counts as writable."""
        folders = self.path, f"{self.uri('catalog')}/_versions"
        return fs.is_remote(self.path) or all(os.access(folder, os.W_OK) for folder in folders)

    def create(self, *, demo: bool = False) -> None:
        """Make the store, unless it is there."""
        others = {name for name in fs.children(self.path) if not name.startswith(".")} - {"catalog.lance"}
        self.catalog.refresh()
        if self.exists:
            return
        require(not others, f"{self.path} holds other files and no store. Name a new or empty folder with --store.")
        header = Header(uuid=str(uuid.uuid4()), format=FORMAT, demo=demo)
        self.catalog.put(lambda: self.header if self.exists else header)

    def uri(self, table: str) -> str:
        return f"{self.path}/{table}.lance"

    def model_folder(self, name: str) -> str:
        return f"{self.path}/models/{name}"

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self.path)

    def upgrade(self) -> None:
        """Call before recording what an older release would misread. Older formats need no other change."""
        if self.header.format < FORMAT:
            self.catalog.put(lambda: replace(self.header, format=FORMAT))

    @cached_property
    def class_changes(self) -> ClassChanges:
        return ClassChanges()

    def classes(self, key: str) -> list[str]:
        """Return a stored class list, by today's names."""
        return self.class_changes.renamed(self.catalog.get(ClassList, key).names)

    def keep_classes(self, names: list[str]) -> str:
        """Store a class list, once however many iterations and models share it, and return its key."""
        classes = ClassList(names=names)
        if not self.catalog.find(ClassList, classes.key):
            self.catalog.put(lambda: classes)
        return classes.key

    def complete_iterations(self) -> list[Iteration]:
        return [iteration for iteration in self.catalog.all(Iteration) if iteration.complete]

    def iteration(self, number: int | None = None) -> Iteration:
        """A complete iteration: by default the newest."""
        complete = {iteration.number: iteration for iteration in self.complete_iterations()}
        require(complete, "The pool has no complete iteration of labels yet. Run `nslabels infer` first.")
        number = max(complete) if number is None else number
        require(number in complete, f"There is no complete iteration {number}. The store has: {listing(complete)}.")
        return complete[number]

    def kept_manifests(self) -> list[Manifest]:
        return [manifest for manifest in self.catalog.all(Manifest) if not manifest.removed]

    def promoted_model(self) -> Model | None:
        """The model that commands use when none is named."""
        return next((model for model in reversed(self.catalog.all(Model)) if model.promoted), None)
