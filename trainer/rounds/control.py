"""Where a student's control starts, so that it has had as much training and no pseudo-label."""

from typing import Any

from nslabels.store import Store, lineage
from nslabels.store.records import Model, Run


def control_course(store: Store, student: Model) -> tuple[dict[str, Any], int]:
    """The options of `train` that start it, and its steps.

    It continues an earlier run's control, if the student continues that run's student. Otherwise it starts where the
    student's weights had yet to see a pseudo-label.
    """
    line, control = unmatched(store, store.catalog.find(Model, student.parent or ""))
    start = {"init": control} if control else start_of([student, *line][-1])
    return start, sum(model.recipe["steps"] for model in [student, *line])


def unmatched(store: Store, model: Model | None) -> tuple[list[Model], str | None]:
    """`model` and the students that it continues, back to one that has a control; and that control."""
    judged = [run for run in store.catalog.all(Run) if run.student and run.control]
    controls = {store.catalog.get(Model, run.student or "").digest: run.control for run in judged}
    line = [each for each in lineage.parents(store, model) if lineage.teaching(store, each)]
    matched = next((place for place, each in enumerate(line) if each.digest in controls), None)
    return line[:matched], None if matched is None else controls[line[matched].digest]


def start_of(model: Model) -> dict[str, Any]:
    """The options of `train` that start where this model did."""
    return {"model": model.origin} | ({} if model.pretrained else {"init": "scratch"})
