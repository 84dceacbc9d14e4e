"""The report's verdict, from the answers that `train`, `run` and `eval` have kept."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import pyarrow as pa

from nslabels.comparison import Comparison, compare, overall, proportion
from nslabels.store import answers, lineage
from nslabels.store.images import Images, Split
from nslabels.store.records import Model, Run


@dataclass(frozen=True, kw_only=True)
class Verdict:
    split: str
    images: int
    baseline_accuracy: float
    accuracy: float
    comparison: Comparison
    control_accuracy: float | None  # these two if `run` trained a control for the model
    against_control: Comparison | None
    word: str  # of both comparisons together


def verdict(images: Images) -> Verdict | None:
    """The newest model against the first of its teachers or, if a run made it, that run's verdict.

    It is on test if all were scored there, else on val.
    """
    store, catalog = images.store, images.store.catalog
    model, controls = next(reversed(catalog.all(Model)), None), list[Model]()
    teachers = lineage.teaching(store, model)
    if model and (run := catalog.find(Run, model.run or 0)) and run.student:
        model, controls = catalog.get(Model, run.student), [catalog.get(Model, run.control)] if run.control else []
        teachers = lineage.teaching(store, model)
        teachers = [each for each in teachers if each.number >= run.after_iteration] or teachers
    splits: list[Split] = ["test", "val"]
    for teacher, split in product(reversed(teachers), splits):
        assert model is not None
        digests = [teacher.teacher_digest, model.digest, *(control.digest for control in controls)]
        marks = [found for digest in digests if (found := answers.marked(images, digest, split)) is not None]
        if len(marks) == len(digests) and len(
            shared := reduce(np.intersect1d, (each["id"].to_numpy() for each in marks))
        ):
            old, new, *others = (each["right"].to_numpy()[np.isin(each["id"], shared)] for each in marks)
            pairs = [compare(teacher.teacher, old, model.name, new)]
            pairs += [
                compare(control.name, right, model.name, new) for control, right in zip(controls, others, strict=True)
            ]
            return Verdict(
                split=split,
                images=len(old),
                baseline_accuracy=float(old.mean()),
                accuracy=float(new.mean()),
                comparison=pairs[0],
                control_accuracy=float(others[0].mean()) if others else None,
                against_control=pairs[1] if others else None,
                word=overall(pairs),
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
