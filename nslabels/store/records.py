"""What the catalogue holds. These fields are the stored format: a new one needs a default."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import xxhash


@dataclass(frozen=True, kw_only=True)
class Record:
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def key(self) -> str:
        """A record replaces an earlier one of the same kind and key."""
        return ""


@dataclass(frozen=True, kw_only=True)
class Numbered(Record):
    number: int

    @property
    def key(self) -> str:
        return str(self.number)


@dataclass(frozen=True, kw_only=True)
class Header(Record):
    uuid: str
    format: int
    demo: bool


@dataclass(frozen=True, kw_only=True)
class Root(Numbered):
    """A source. Images name their files relative to it, so it can move."""

    location: str
    relative: str | None  # from the store to a folder; None for a source whose bytes the store keeps
    whites: dict[str, float] = field(default_factory=dict)  # for each kind of image deeper than 8 bits

    @property
    def loose(self) -> bool:
        return self.relative is not None


@dataclass(frozen=True, kw_only=True)
class Grouping(Record):
    """A metadata column whose values are held out whole."""

    column: str

    @property
    def key(self) -> str:
        return self.column


@dataclass(frozen=True, kw_only=True)
class ClassList(Record):
    names: list[str]

    @cached_property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.names).encode())


@dataclass(frozen=True, kw_only=True)
class Iteration(Numbered):
    teacher: str
    teacher_digest: str = ""  # this and the next three are empty for imported predictions
    teacher_parameters: int = 0
    preprocessing: dict[str, Any] = field(default_factory=dict)
    precision: str = ""
    classes: str  # a ClassList's key
    top_k: int
    previous: int | None  # the iteration that prev_label, prev_conf and flips look back on
    images_version: int
    embeddings: bool = False
    distances: bool = False  # it has embeddings, and there were labelled images to measure from
    version: int | None = None  # of its table, once complete
    images: int = 0
    id_digest: str = ""

    @property
    def table(self) -> str:
        return f"labels_{self.number}"

    @property
    def img_size(self) -> int | None:
        return self.preprocessing["input_size"][-1] if self.preprocessing else None

    @property
    def complete(self) -> bool:
        return self.version is not None


@dataclass(frozen=True, kw_only=True)
class Manifest(Numbered):
    table: str
    version: int
    digest: str
    iteration: int
    labels_version: int
    images_version: int
    predicate: str | None
    balance: int | str | None
    max_repeat: int | None
    sql: str
    images: int
    samples: int  # images, counting repeats


@dataclass(frozen=True, kw_only=True)
class Model(Record):
    name: str
    architecture: str
    origin: str  # the model name that it was built from
    pretrained: bool  # whether it started from that model's weights
    parent: str | None  # the stored model whose weights it started from
    classes: str
    parameters: int
    digest: str  # of its weights, classes and preprocessing
    files: dict[str, str]  # name -> SHA-256
    manifests: list[int]
    images_version: int  # says which labelled images it saw
    recipe: dict[str, Any]
    promoted: bool
    val_accuracy: float | None
    seconds: float

    @property
    def key(self) -> str:
        return self.name
