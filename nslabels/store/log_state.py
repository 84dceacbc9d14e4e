"""How much of the decisions log a version of the `images` table reflects. It is kept in that version's metadata."""

import json
from dataclasses import asdict, dataclass, field

from nslabels.store import tables
from nslabels.store.class_changes import ClassChanges

_KEY = b"nslabels.decisions"


@dataclass(frozen=True)
class LogState:
    """A batch of decisions counts once a commit to `images` has named it, so the two tables change as one."""

    batch: int = 0  # the last that counts
    abandoned: list[int] = field(default_factory=list)  # earlier batches whose commands failed before that commit
    classes: ClassChanges = field(default_factory=ClassChanges)
    syncs: int = 0  # how many commits have changed what sources say, as opposed to what people have decided

    @classmethod
    def of(cls, images: tables.Table | None) -> "LogState | None":
        """Return a version's state, or None if it was written before there was a log."""
        if images is None:
            return cls()
        stored = (images.schema.metadata or {}).get(_KEY)
        if stored is None:
            return None
        fields = json.loads(stored)
        return cls(**fields | {"classes": ClassChanges(**fields["classes"])})

    def metadata(self) -> dict[bytes, str]:
        return {_KEY: json.dumps(asdict(self))}
