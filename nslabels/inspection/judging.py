"""The report's verdict, from the answers that `train` and `eval` have kept."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nslabels.comparison import Comparison, compare, proportion
from nslabels.store import answers, lineage
from nslabels.store.images import Images
from nslabels.store.records import Model


@dataclass(frozen=True, kw_only=True)
class Verdict:
    split: str
    images: int
    baseline_accuracy: float
    accuracy: float
    comparison: Comparison


def verdict(images: Images) -> Verdict | None:
    """The newest model against the first of its teachers that has been scored: on test if both were, else on val."""
    model = images.store.promoted_model()
    for name, digest in reversed(_teachers(images, model) if model else []):
        for split in ("test", "val"):
            assert model is not None
            before, after = answers.marked(images, digest, split), answers.marked(images, model.digest, split)
            if before is None or after is None:
                continue
            _, mine, theirs = np.intersect1d(before["id"], after["id"], return_indices=True)
            if len(mine):
                old, new = before["right"].to_numpy()[mine], after["right"].to_numpy()[theirs]
                return Verdict(
                    split=split,
                    images=len(old),
                    baseline_accuracy=float(old.mean()),
                    accuracy=float(new.mean()),
                    comparison=compare(name, old, model.name, new),
                )
    return None


def rounds(images: Images) -> pa.Table:
    """Each stored model's accuracy on val, oldest first: `name`, `accuracy`, `low`, `high`."""
    rows = []
    for model in images.store.catalog.all(Model):
        if (marks := answers.marked(images, model.digest, "val")) is not None:
            hits = int(marks["right"].to_numpy().sum())
            low, high = proportion(hits, len(marks))
            rows.append({"name": model.name, "accuracy": hits / len(marks), "low": low, "high": high})
    return pa.Table.from_pylist(rows)


def _teachers(images: Images, model: Model) -> list[tuple[str, str]]:
    """The name and digest of its teacher, that one's teacher, and so on."""
    store, chain = images.store, list[tuple[str, str]]()
    pupil: Model | None = model
    while pupil and pupil.manifests:
        iteration = lineage.iterations(store, pupil)[0]
        if (iteration.teacher, iteration.teacher_digest) in chain:
            break
        chain.append((iteration.teacher, iteration.teacher_digest))
        pupil = lineage.stored_model(store, iteration.teacher_digest)
    return chain
