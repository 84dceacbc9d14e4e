"""A tree of files, whether on disk, on S3 or in archives."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator

import pyarrow as pa

from nslabels.io import paths, table_reader
from nslabels.io.text import InputFile
from nslabels.sources import layout
from nslabels.sources.entries import Entry

_MAX_TABLES_IN_FOLDER = 40  # of one kind: more than that are one for each image
_MAX_TABLES = 10_000


class Tree(ABC):
    """Files by their paths below the top. Only counts are held, since there may be hundreds of millions."""

    def __init__(self, title: str, location: str, *, loose: bool) -> None:
        self.title = title
        self.location = location
        self.loose = loose
        self.folders: Counter[str] = Counter()  # how many images lie directly in each
        self.ignored: Counter[str] = Counter()  # the other files, by extension
        self.stated_labels: dict[str, set[str]] = {}  # by folder, the labels that `entries` gives, as written
        self.metadata = pa.schema([])  # that `entries` gives
        self._tables: dict[tuple[str, str], list[str]] = {}

    @abstractmethod
    def names(self) -> Iterator[str]:
        """Yield each file's path."""

    @abstractmethod
    def file(self, name: str) -> InputFile:
        """Return a file that is not an image."""

    @abstractmethod
    def entries(self, folders: set[str], wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entry]]:
        """Yield the path and entry of each `wanted` image. All of them are in `folders`."""

    def scopes(self, folder: str) -> list[str]:
        """Return what the entries' paths start with below a folder."""
        return [folder and f"{folder}/"]

    @property
    def tables(self) -> list[str]:
        """The files that may be lists of images or of classes, from the top down."""
        found = [name for names in self._tables.values() if len(names) <= _MAX_TABLES_IN_FOLDER for name in names]
        return sorted(found, key=lambda name: (name.count("/"), name))

    def count(self, name: str) -> None:
        """Take note of a file."""
        kind = layout.kind_of(name)
        if kind in paths.EXTENSIONS:
            self.folders[layout.folder_of(name)] += 1
            return
        self.ignored[kind] += 1
        if kind in table_reader.SUFFIXES and len(self._tables) < _MAX_TABLES:
            # A list keeps its place among files for each image, whose names have numbers in them.
            numbered = any(map(str.isdigit, name.rpartition("/")[2]))
            alike = self._tables.setdefault((layout.folder_of(name), f"{kind}{numbered}"), [])
            if len(alike) <= _MAX_TABLES_IN_FOLDER:
                alike.append(name)
