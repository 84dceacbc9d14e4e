"""What the catalogue holds. These fields are the stored format: a new one needs a default."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import xxhash


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def key_of(value: object) -> str:
    """Return a short hash of anything that JSON can spell."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass(frozen=True, kw_only=True)
class Record:
    created: str = field(default_factory=now)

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
    relative: str | None  # from the store to a folder, or empty if either is on S3; None if the store keeps the bytes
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
    runtime: str = ""  # what ran the teacher's network: torch, torch.compile or openvino
    classes: str  # a ClassList's key
    top_k: int
    previous: int | None  # the iteration that prev_label, prev_conf and flips look back on
    images_version: int
    embeddings: bool = False  # it has a table of its teacher's features, as before format 3
    distances: bool = False  # there were features, and labelled images to measure from
    features: str = ""  # the key of the cached features that go with it, and that its distances were measured in
    usual_distance: float | None = None  # within which 95% of the labelled images are of the others
    version: int | None = None  # of its table, once complete
    images: int = 0
    id_digest: str = ""
    snapshot: int | None = None  # if its teacher was a student in training, and is not stored: its first manifest
    removed: bool = False  # by `gc`

    @property
    def table(self) -> str:
        return f"labels_{self.number}"

    @property
    def img_size(self) -> int | None:
        return self.preprocessing["input_size"][-1] if self.preprocessing else None

    @property
    def complete(self) -> bool:
        return self.version is not None and not self.removed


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
    rules: dict[str, Any] = field(default_factory=dict)  # the other options of `query` that were used
    factors: list[float] | None = None  # for each class: what alignment multiplies the teacher's probability by
    removed: bool = False  # by `gc`
    has_ids: bool = True  # its table outlives it, if a model trained on it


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
    run: int | None = None  # the run that made it
    job: str = ""  # a digest of the command and the data that made it
    features: str = ""  # if it is a head on a frozen backbone: the key of that backbone's features
    layer: str = ""  # and which of their layers the head reads

    @property
    def is_head(self) -> bool:
        """Whether the model is a linear head on a frozen backbone, which is also called a linear probe."""
        return bool(self.features)

    @property
    def key(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class Claim(Record):
    """A model's name, taken while its files are written and until its training has been reported."""

    name: str
    job: str  # only this one may take the claim over; empty once it is released
    token: str

    @property
    def key(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class Metrics(Record):
    """The curves of the model with this job and digest."""

    job: str
    digest: str
    points: list[tuple[int, str, float]]  # step, metric, value

    @property
    def key(self) -> str:
        return self.job + self.digest


@dataclass(frozen=True, kw_only=True)
class Run(Numbered):
    """How far a `run` has come. It is recorded again after each stage."""

    options: dict[str, Any]
    after_iteration: int  # the store's last when it began
    teacher: str | None = None
    plan: dict[str, Any] = field(default_factory=dict)  # its first teacher, and what a budget in minutes came to
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # each finished one's model, and its gain on val
    student: str | None = None  # this and the rest are set once it has ended
    control: str | None = None
    best: str | None = None
    verdict: str | None = None


@dataclass(frozen=True, kw_only=True)
class Robustness(Record):
    """One model's results under one kind of stress, or one attack, on one set of images."""

    model: str
    digest: str
    data: str  # a split, or a folder
    suite: str  # `corruptions`, `perturbations` or `attack`
    images: int
    reference: str | None
    rows: list[dict[str, Any]]  # measure, kind, level, value, in_training_noise

    @property
    def key(self) -> str:
        strength = self.rows[0]["level"] if self.suite == "attack" else None
        return json.dumps([self.digest, self.data, self.suite, strength, self.rows[0]["measure"]])
