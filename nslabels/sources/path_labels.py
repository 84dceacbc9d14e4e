"""The labels that images' paths give: the names of their class folders, or of the files themselves."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from nslabels.errors import NslabelsError
from nslabels.io.cells import CONTROL, class_name
from nslabels.io.labels import LabelError, refuse_multi_label, resolve_labels
from nslabels.io.paths import escaped
from nslabels.limits import check_classes
from nslabels.sources import layout, splits
from nslabels.sources.entries import ReadOptions


class PathLabels:
    """The class of each image in `folders`, by its path. `names` lists the images, and is called only if need be.

    Unless `strict`, paths that are in doubt give no labels. Otherwise `try_file_names` raises the doubt.
    """

    def __init__(
        self,
        where: str,
        folders: Mapping[str, layout.Folder],
        names: Callable[[], Iterable[str]],
        reading: ReadOptions,
        notes: list[str],
        *,
        strict: bool,
    ) -> None:
        self._where = where
        self._folders = folders
        self._names = names
        self._reading = reading
        self._notes = notes
        self._strict = strict
        self._by_file: dict[str, str | None] = {}
        self._doubt: NslabelsError | None = None
        self._by_folder: dict[str, str | None] = {}
        if reading.labels_from == "none":
            return
        if reading.label_pattern or reading.labels_from == "filenames":
            self._label_files(list(names()))
            return
        try:
            layout.find_classes(where, folders, reading, notes if strict else [])
            classes = self._classes({folder.label for folder in folders.values() if folder.label})
            self._by_folder = {path: classes[folder.label] for path, folder in folders.items() if folder.label}
        except NslabelsError as error:
            self._doubt = error

    def of(self, name: str) -> str | None:
        return self._by_file.get(name) or self._by_folder.get(layout.folder_of(name))

    @property
    def classes(self) -> set[str]:
        return set(filter(None, [*self._by_file.values(), *self._by_folder.values()]))

    @property
    def has_classes(self) -> bool:
        """Whether the paths tell classes apart. One folder above all the images may only be wrapping them."""
        return len(self.classes) > 1 or not self.classes.isdisjoint(self._reading.known_classes)

    @property
    def labelled_folders(self) -> set[str]:
        by_file = {layout.folder_of(name) for name, label in self._by_file.items() if label}
        return by_file | {path for path, label in self._by_folder.items() if label}

    def try_file_names(self) -> None:
        """Say that the paths are all there is to go by. With no class folders, the files' names may hold classes."""
        if not self._strict:
            return
        if self._doubt:
            raise self._doubt
        if self._reading.labels_in_paths:
            return
        by_folder = self._by_folder if self.has_classes else {}
        with_classes = {self._folders[path].split for path in by_folder}
        by_split = defaultdict[str | None, list[str]](list)
        if any(folder.split not in with_classes for folder in self._folders.values()):
            for name in self._names():
                folder = self._folders[layout.folder_of(name)]
                if folder.split not in with_classes and not folder.holds_masks:
                    by_split[folder.split].append(name)
        known = {*self._reading.known_classes, *filter(None, by_folder.values())}
        chosen = []
        for split in sorted(by_split, key=lambda name: splits.role_of(name or "") != "labeled"):
            found = set(filter(None, (layout.class_in_name(name, None) for name in by_split[split])))
            if layout.names_hold_classes(by_split[split], known) and (not by_folder or found <= known):
                chosen += by_split[split]
                known |= found
        if chosen:
            self._by_folder = by_folder
            self._label_files(chosen)
            example = next(name for name in chosen if self.of(name))
            self._notes.append(f"Classes are taken from the files' names: {escaped(example)} is {self.of(example)}.")

    def _label_files(self, names: list[str]) -> None:
        written = {name: layout.class_in_name(name, self._reading.label_pattern) for name in names}
        classes = self._classes(set(filter(None, written.values())))
        self._by_file = {name: label and classes[label] for name, label in written.items()}

    def _classes(self, written: Collection[str]) -> dict[str, str | None]:
        """Return the class that each name of a folder stands for."""
        reading = self._reading
        valid = [name for name in sorted(written) if escaped(name) == name]  # the others' images are failures
        unusable: dict[str, str | None] = dict.fromkeys(written)
        if not self._strict and not reading.classes:
            return unusable | {name: class_name(name) or None for name in valid if not CONTROL.search(name)}
        check_classes(len(written), self._where)
        try:
            if reading.classes:
                return unusable | resolve_labels(valid, classes=reading.classes, known=reading.known_classes)
            spelling = {class_name(name): name for name in reading.known_classes}
            names = {name: class_name(name) or None for name in valid}
            refuse_multi_label(names, spelling, folders=True)
        except LabelError as error:
            raise NslabelsError(f"In the paths of {self._where}, {error}") from None
        for name in valid:
            if CONTROL.search(name):
                raise NslabelsError(f"The class {name!r} in {self._where} has a control character in it. Rename it.")
        return unusable | {name: label and spelling.get(label, label) for name, label in names.items()}
