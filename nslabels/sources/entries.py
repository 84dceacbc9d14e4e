"""What every kind of source hands to `add`."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa


@dataclass(slots=True)
class Entry:
    """One would-be image."""

    path: str  # within its source
    label: str | None
    data: bytes | None = None  # None for a loose file, which is read where it lies
    metadata: dict[str, Any] | None = None
    problem: str | None = None  # why it can't be used, if the source knows already


@dataclass(frozen=True, kw_only=True)
class Source:
    location: str
    loose: bool  # a folder of files; otherwise the store keeps the bytes
    entries: Iterable[Entry]
    total: int
    partial: bool = False  # only some of what is at `location`, so an absent image has not gone
    metadata: pa.Schema = field(default_factory=lambda: pa.schema([]))
    ignored: Counter[str] = field(default_factory=Counter)  # by extension


def class_name(text: str) -> str:
    """macOS decomposes accents in folder names; the class is the same."""
    return unicodedata.normalize("NFC", text)
