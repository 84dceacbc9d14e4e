"""The store: Lance tables in one folder, here or on S3, which `lancedb.connect` opens as a database."""

import os
import uuid
from dataclasses import replace
from pathlib import Path

from nslabels import fs
from nslabels.errors import NslabelsError, listing, require
from nslabels.options.base import Location
from nslabels.store import tables
from nslabels.store.catalog import Catalog
from nslabels.store.class_changes import ClassChanges
from nslabels.store.log_state import LogState
from nslabels.store.records import ClassList, Header, Iteration, Manifest, Model

FORMAT = 3


def location_of(location: Location | None) -> str:
    """Return `location`, else `$NSLABELS_STORE`, else `./nslabels.db`."""
    place = fs.resolve(location or os.environ.get("NSLABELS_STORE") or "nslabels.db")
    require(is_unicode(place), f"The store's path {place!a} is not valid UTF-8. Rename the folder, or name another.")
    if fs.is_remote(place):
        fs.require_bucket(place)
    return place


def is_unicode(path: str) -> bool:
    """Return whether a path can be stored. Python keeps the bytes of a name that is not UTF-8 as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in path)


class Store:
    """This is a handle on a store, which may not exist yet: nothing is written before `create`."""

    def __init__(self, location: Location | None = None) -> None:
        self.path = location_of(location)
        require(not fs.is_file(self.path), f"{self.path} is a file, not a store. Name a folder with --store.")
        self.catalog = Catalog(self.uri("catalog"))
        self.found_roots: dict[tuple[int, str], str] = {}  # a cache for `images.prefix`
        self.image_lookup: tables.ById | None = None  # and one for `Images.by_id`
        self._class_changes: ClassChanges | None = None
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
        return fs.is_writable(self.path) and fs.is_writable(f"{self.uri('catalog')}/_versions")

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
        """Mark the store with today's format. Call it before recording what an older release would misread."""
        if self.header.format < FORMAT:
            self.catalog.put(lambda: replace(self.header, format=FORMAT))

    @property
    def class_changes(self) -> ClassChanges:
        """What `classes` has done, as this handle first saw it."""
        if self._class_changes is None:
            state = LogState.of(tables.find(self.uri("images")))
            self._class_changes = state.classes if state else ClassChanges()
        return self._class_changes

    def follow_classes(self, changes: ClassChanges, *, own: bool = False) -> None:
        """Take note of the newest class changes. Unless they are our `own`, the names in use must still be right."""
        require(
            own or self._class_changes is None or not changes.differing(self._class_changes),
            "The classes were renamed, merged or dropped while this command ran. Run it again.",
        )
        self._class_changes = changes

    def classes(self, key: str) -> list[str]:
        """Return a stored class list, by today's names."""
        return self.class_changes.renamed(self.catalog.get(ClassList, key).names)

    def require_current_classes(self, iteration: Iteration) -> None:
        """Refuse to select from an iteration that has a class which has since been merged or dropped."""
        former = [name for name in self.classes(iteration.classes) if self.class_changes.current(name) != name]
        require(
            not former,
            f"Iteration {iteration.number} has classes that have since been merged or dropped: {listing(former)}. "
            "Label the pool again with `nslabels infer`, or take the change back with `nslabels undo`.",
        )

    def keep_classes(self, names: list[str]) -> str:
        """Store a class list, once however many iterations and models share it, and return its key."""
        classes = ClassList(names=names)
        if not self.catalog.find(ClassList, classes.key):
            self.catalog.put(lambda: classes)
        return classes.key

    def complete_iterations(self) -> list[Iteration]:
        return [iteration for iteration in self.catalog.all(Iteration) if iteration.complete]

    def iteration(self, number: int | None = None) -> Iteration:
        """Return a complete iteration: by default the newest."""
        complete = {iteration.number: iteration for iteration in self.complete_iterations()}
        require(complete, "The pool has no complete iteration of labels yet. Run `nslabels infer` first.")
        number = max(complete) if number is None else number
        require(number in complete, f"There is no complete iteration {number}. The store has: {listing(complete)}.")
        return complete[number]

    def kept_manifests(self) -> list[Manifest]:
        return [manifest for manifest in self.catalog.all(Manifest) if not manifest.removed]

    def promoted_model(self) -> Model | None:
        """Return the model that commands use when none is named."""
        return next((model for model in reversed(self.catalog.all(Model)) if model.promoted), None)
