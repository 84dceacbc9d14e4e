"""What every kind of source hands to `add`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from nslabels.errors import listing, require
from nslabels.io.class_files import ClassTable
from nslabels.options.images import Split


@dataclass(slots=True)
class Entry:
    """One file or row of a source, which may become an image."""

    path: str  # within its source
    label: str | None
    data: bytes | None = None  # None for a loose file, which is read where it lies
    metadata: dict[str, Any] | None = None
    problem: str | None = None  # why it can't be used, if the source knows already
    stamp: tuple[int, int] | None = None  # a loose file's size and time, if the source knows already


@dataclass(frozen=True, kw_only=True)
class Source:
    """Images that are added together, to one split."""

    location: str  # a folder of loose files, or else whatever goes before an entry's path
    loose: bool  # otherwise the store keeps the bytes
    entries: Iterable[Entry]
    total: int | None  # None for a stream that does not say
    whole: tuple[str, ...] = ()  # the path prefixes under which these are all the entries, so an absent image has gone
    states_labels: bool = False  # they come from a column, rather than from folder names that may mean anything
    metadata: pa.Schema = field(default_factory=lambda: pa.schema([]))
    ignored: Counter[str] = field(default_factory=Counter)  # by extension
    notes: list[str] = field(default_factory=list)
    classes: frozenset[str] = frozenset()  # those of its whole dataset that are known before the entries are read
    split: Split | None = None  # what its dataset says that it is for, where each split is added as itself


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a source. Those from `split` on are the options of `add`."""

    needs_labels: bool = False
    by_split: bool = False  # a dataset's own splits may each be added as itself
    known_classes: frozenset[str] = frozenset()
    split: str | None = None
    config: str | None = None
    streaming: bool = False
    image_column: str | None = None
    label_column: str | None = None
    classes: ClassTable | None = None
    labels_from: str | None = None
    class_level: int | None = None
    label_pattern: str | None = None
    root: str | None = None
    skip_missing: bool = False

    @property
    def labels_in_paths(self) -> bool:
        """Whether the user has said that the classes are in the names of folders or files."""
        return bool(self.labels_from in ("folders", "filenames") or self.class_level or self.label_pattern)

    @property
    def reads_label_columns(self) -> bool:
        return not self.labels_in_paths and self.labels_from != "none"

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse these options, which mean nothing for this kind of source."""
        given = ["--" + name.replace("_", "-") for name in names if getattr(self, name)]
        require(not given, f"{listing(given)} can't be used on {kind}.")
