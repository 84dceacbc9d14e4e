"""What every kind of source hands to `add`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from nslabels.errors import listing, require
from nslabels.io.cells import CONTROL, class_name

LABEL_NAMES = ("label", "labels", "class", "class_name", "category")


@dataclass(slots=True)
class Entry:
    """One would-be image."""

    path: str  # within its source
    label: str | None
    data: bytes | None = None  # None for a loose file, which is read where it lies
    metadata: dict[str, Any] | None = None
    problem: str | None = None  # why it can't be used, if the source knows already
    stamp: tuple[int, int] | None = None  # a loose file's size and time, if the source knows already


@dataclass(frozen=True, kw_only=True)
class Source:
    location: str  # a folder of loose files, or else whatever goes before an entry's path
    loose: bool  # otherwise the store keeps the bytes
    entries: Iterable[Entry]
    total: int | None  # None for a stream that does not say
    whole: tuple[str, ...] = ()  # the path prefixes under which these are all the entries, so an absent image has gone
    states_labels: bool = False  # they come from a column, rather than from folder names that may mean anything
    metadata: pa.Schema = field(default_factory=lambda: pa.schema([]))
    ignored: Counter[str] = field(default_factory=Counter)  # by extension
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a source: the options of `add`, which see."""

    needs_labels: bool = False
    split: str | None = None
    config: str | None = None
    streaming: bool = False
    image_column: str | None = None
    label_column: str | None = None
    classes: list[str] | None = None
    root: str | None = None
    skip_missing: bool = False

    def allow_only(self, kind: str, *names: str) -> None:
        """Refuse options that mean nothing for this kind of source."""
        given = [name for name, value in vars(self).items() if value and name not in ("needs_labels", *names)]
        hint = " To say what the images are for, use --as." if "split" in given else ""
        require(not given, f"{listing('--' + name.replace('_', '-') for name in given)} can't be used on {kind}.{hint}")

    def class_of(self, value: object) -> str | None:
        """A label cell's class. With `classes`, a number is a position in them. Raises ValueError."""
        if value is None or value == "" or value != value:
            return None
        text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
        if CONTROL.search(text):
            raise ValueError(f"label {text!r} has a line break or another control character in it")
        if self.classes and text not in self.classes:
            if not (text.isdecimal() and int(text) < len(self.classes)):
                raise ValueError(f"label {text} is not one of the {len(self.classes):,} in --classes")
            return self.classes[int(text)]
        return class_name(text)
