"""The control: a model that has had as much training as the student, and no pseudo-label."""

from dataclasses import replace

from nslabels.options.training import LEARNING, NOISE, SCHEDULE, TrainOptions
from nslabels.store import Store, lineage
from nslabels.store.records import Model, Run
from nslabels.trainer.config import copy_options, names_in, with_defaults


def control_options(store: Store, student: Model, shared: TrainOptions) -> TrainOptions:
    """Return the options that train a student's control. `shared` are the run's options for every model.

    If the student continues an earlier run's student, the control continues that run's control. Otherwise it starts
    from the last weights that had seen no pseudo-label, and takes all the steps that the student has had since.
    """
    earlier, control = students_without_control(store, store.catalog.find(Model, student.parent or ""))
    students = [student, *earlier]
    start = TrainOptions(init=control) if control else same_start_as(students[-1])
    taught = next(model for model in lineage.parents(store, student) if model.manifests)
    alike = copy_options(taught, [name for name in names_in(LEARNING, NOISE, SCHEDULE) if name != "ema_decay"])
    steps = sum(model.recipe["steps"] for model in students)
    # The moving average's default follows the number of steps, which may be more than the student's own.
    return replace(with_defaults(with_defaults(alike, shared), start), steps=steps, precision=shared.precision)


def students_without_control(store: Store, model: Model | None) -> tuple[list[Model], str | None]:
    """Return `model` and the students that it continues, back to one that has a control; and that control."""
    runs = [run for run in store.catalog.all(Run) if run.student and run.control]
    controls = {store.catalog.get(Model, run.student or "").digest: run.control for run in runs}
    students = [each for each in lineage.parents(store, model) if lineage.teaching(store, each) and not each.is_head]
    for index, each in enumerate(students):
        if each.digest in controls:
            return students[:index], controls[each.digest]
    return students, None


def same_start_as(model: Model) -> TrainOptions:
    """Return the options that start a training from the weights that `model` started from."""
    return TrainOptions(model=model.origin, init=None if model.pretrained else "scratch")
