"""Reading a tree of files as a dataset: which split each image is in, and where its label comes from."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import pyarrow as pa

from nslabels.errors import NslabelsError, listing, require
from nslabels.io.labels import LabelError
from nslabels.options.images import Split
from nslabels.sources import layout, splits
from nslabels.sources.annotations import has_metadata_list, list_roles, name_labels, read_annotations
from nslabels.sources.entries import Entry, ReadOptions, Source
from nslabels.sources.path_labels import PathLabels
from nslabels.sources.tree import Tree


def read_tree(tree: Tree, reading: ReadOptions) -> list[Source]:
    """Return the sources in a folder or in archives. Its layout and lists are checked before anything is added."""
    reading.refuse("a folder or an archive", "config", "streaming", "root")
    layout.require_images(tree.title, tree.folders.total(), tree.ignored)
    folders = layout.find_splits(tree.folders, reading)
    if reading.needs_labels or reading.labels_in_paths or reading.classes:
        return _Dataset(tree, folders, reading, strict=True).sources()
    roles = {splits.role_of(folder.split or "") for folder in folders.values()} - {None} | list_roles(tree)
    has_splits = "labeled" in roles and len(roles) > 1
    if reading.by_split and reading.labels_from != "none" and ("labeled" in roles or has_metadata_list(tree)):
        try:
            sources = _Dataset(tree, folders, reading, strict=True).sources()
        except NslabelsError as error:
            if has_splits:
                raise NslabelsError(f"{error}\nTo put every image in the pool instead, give --as unlabeled.") from None
        else:
            if any(source.split for source in sources):
                return sources
    return _Dataset(tree, layout.find_splits(tree.folders, reading), reading, strict=False).sources()


class _Dataset:
    """A tree's images with their labels and splits. Unless `strict`, they are for the pool, and need no labels."""

    def __init__(self, tree: Tree, folders: dict[str, layout.Folder], reading: ReadOptions, *, strict: bool) -> None:
        self._tree = tree
        self._folders = folders
        self._reading = reading
        self._strict = strict
        self._notes: list[str] = []
        self._images = cache(lambda: list(filter(layout.is_image, tree.names())))
        self._stated = self._stated_classes()
        self._listed = read_annotations(tree, self._images, reading, self._notes, strict=strict)
        self._paths = PathLabels(tree.title, folders, self._images, reading, self._notes, strict=strict)
        self._labels_from_paths = not self._stated
        if any(self._listed.labels.values()) and not self._stated:
            self._reconcile_lists_and_folders()
        elif not self._stated:
            self._rely_on_paths()

    def sources(self) -> list[Source]:
        tree = self._tree
        counts, labelled = self._count()
        plan: splits.Plan = {}
        if labelled or not self._reading.needs_labels:
            has_labels = {name: name in labelled for name in counts}
            plan = splits.plan_splits(tree.title, has_labels, self._reading, self._notes)
        if self._reading.needs_labels and labelled.isdisjoint(plan):
            raise NslabelsError(
                f"The images in {tree.title} have no class. Put them in one sub-folder for each class, or add a list "
                "of them with labels. If the names of folders or files hold the classes, say where with --class-level "
                "or --label-pattern. To add the images to the pool, leave out --as."
            )
        left_out = sum(count for name, count in counts.items() if name not in plan)
        masks = tree.folders.total() - counts.total()
        ignored = tree.ignored + Counter({"(other splits)": left_out, "(masks)": masks})
        for column in tree.metadata:
            self._listed.types.add(column.name, column.type)
        metadata: pa.Schema = self._listed.types.schema
        in_paths = self._paths.classes if self._labels_from_paths else set()
        classes = {*self._stated.values(), *self._listed.labels.values(), *in_paths}
        sources: list[Source] = []
        for role, names in splits.grouped_by_role(plan):
            sources.append(
                Source(
                    location=tree.location,
                    loose=tree.loose,
                    entries=self._entries(names, role),
                    total=sum(counts[name] for name in names),
                    whole=self._scopes(names, whole=names == counts.keys()),
                    states_labels=bool(self._stated or (self._strict and self._listed.labels)),
                    metadata=metadata,
                    ignored=Counter() if sources else ignored,
                    notes=[] if sources else self._notes,
                    classes=frozenset(filter(None, classes)),
                    split=role,
                )
            )
        return sources

    def _stated_classes(self) -> dict[str, str | None]:
        """Return the class of each label that a WebDataset's samples state."""
        written = {label for labels in self._tree.stated_labels.values() for label in labels}
        if not written or not self._reading.reads_label_columns:
            return {}
        try:
            return name_labels(self._tree, written, "", self._reading, self._notes)
        except LabelError as error:
            raise NslabelsError(f"In {self._tree.title}, {error}") from None

    def _rely_on_paths(self) -> None:
        """Take the labels from the paths, unless a list or annotation that can't be used was meant to give them."""
        listed = self._listed
        problem = listed.problem if self._strict else None
        # Annotations that give several classes say more than the files' names do.
        if problem and (listed.overrides_folders or (listed.origins and not self._paths.has_classes)):
            raise problem
        self._paths.try_file_names()
        if problem and not self._paths.has_classes:
            raise problem

    def _reconcile_lists_and_folders(self) -> None:
        """Settle which gives the labels. Where they differ and either could be meant, the user must say."""
        listed = self._listed
        origin = listing(listed.origins, 3)
        if listed.from_sidecars:  # boxes may be of a coarser class than the one in a file's name
            with suppress(NslabelsError):
                self._paths.try_file_names()
        pairs = {(self._paths.of(name), label): name for name, label in listed.labels.items()}
        both = {(folder, label): name for (folder, label), name in pairs.items() if folder and label}
        if not both:
            self._notes.append(f"Labels are taken from {origin}.")
            # Folders that the lists say nothing of are classes only if they are the same ones, or in another split.
            in_splits = all(self._folders[path].split for path in self._paths.labelled_folders)
            self._labels_from_paths = in_splits or not self._paths.classes.isdisjoint(listed.labels.values())
            return
        differing = {pair: name for pair, name in both.items() if pair[0] != pair[1]}
        if not differing:
            return
        folders = {folder for folder, _ in both}
        labels = {label for _, label in both}
        if len(folders) == len(labels) == len(both) > 1 and all(map(str.isdecimal, labels)):
            folder_of = {label: folder for folder, label in both}
            listed.labels = {name: folder_of.get(label or "", label) for name, label in listed.labels.items()}
            return
        # Folders that each mix the list's classes are batches or cameras.
        are_batches = listed.is_own and folders.isdisjoint(labels) and len(both) > len(folders)
        (folder, label), name = next(iter(differing.items()))
        require(
            listed.overrides_folders or are_batches or not self._paths.has_classes,
            f"The labels in {self._tree.title} differ: {name} is {folder} by its path, and {label} by {origin}. "
            "Choose with --labels-from folders, filenames or FILE, or name the field with --label-column.",
        )
        self._labels_from_paths = not folders.isdisjoint(labels)
        self._notes.append(f"Labels are taken from {origin}, not from the paths.")

    def _label(self, name: str) -> str | None:
        return self._listed.labels.get(name) or (self._paths.of(name) if self._labels_from_paths else None)

    def _split(self, name: str) -> str | None:
        own = self._folders[layout.folder_of(name)].split
        return splits.most_held_out([own, self._listed.splits.get(name)]) if self._listed.splits else own

    def _is_mask(self, folder: str) -> bool:
        return self._strict and self._folders[folder].holds_masks

    def _count(self) -> tuple[Counter[str | None], set[str | None]]:
        """Return the number of images in each split, and the splits that have labels."""
        counts = Counter[str | None]()
        labelled = {self._folders[path].split for path in self._tree.stated_labels if self._stated}
        if self._listed.labels or self._listed.splits:
            for name in self._images():
                if not self._is_mask(layout.folder_of(name)):
                    counts[self._split(name)] += 1
                    if self._label(name):
                        labelled.add(self._split(name))
            return counts, labelled
        for path, folder in self._folders.items():
            if not self._is_mask(path):
                counts[folder.split] += folder.count
        if self._labels_from_paths:
            labelled |= {self._folders[path].split for path in self._paths.labelled_folders}
        return counts, labelled

    def _scopes(self, names: set[str | None], *, whole: bool) -> tuple[str, ...]:
        if whole:
            return tuple(self._tree.scopes(""))
        splits_in = defaultdict(set)
        for folder in self._folders.values():
            splits_in[folder.split_folder].add(folder.split)
        own = [] if self._listed.splits else [path for path, found in splits_in.items() if path and found <= names]
        return tuple(scope for path in own for scope in self._tree.scopes(path))

    def _entries(self, names: set[str | None], role: Split | None) -> Iterator[Entry]:
        folders = {
            path
            for path, folder in self._folders.items()
            if not self._is_mask(path) and (folder.split in names or self._listed.splits)
        }
        # Where a list gives the labels, an image that it leaves out joins the pool. Among class folders it is a stray.
        needs_folder = self._reading.needs_labels if role is None else role != "unlabeled"
        needs_folder = needs_folder and not self._stated and not self._listed.labels

        def wanted(name: str) -> bool:
            return layout.folder_of(name) in folders and self._split(name) in names

        for name, entry in self._tree.entries(folders, wanted):
            entry.label = self._stated.get(entry.label or "") if self._stated else self._label(name)
            if name in self._listed.metadata:
                entry.metadata = (entry.metadata or {}) | self._listed.metadata[name]
            if needs_folder and entry.label is None and not entry.problem:
                entry.problem = (
                    "it is not in a class folder" if not self._reading.label_pattern else "its name has no class"
                )
            yield entry
