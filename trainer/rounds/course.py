"""The order of a run: the teacher, the rounds, a last fine-tune, and the control."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from nslabels.errors import NslabelsError
from nslabels.selection.filters import NothingSelected
from nslabels.store import lineage
from nslabels.store.images import Images
from nslabels.store.records import Model
from nslabels.trainer.rounds import settings as recipe
from nslabels.trainer.rounds.control import control_course, start_of
from nslabels.trainer.rounds.one_round import Round
from nslabels.trainer.rounds.relabelling import Relabeller
from nslabels.trainer.rounds.settings import Settings
from nslabels.trainer.rounds.stages import Stages
from nslabels.vision import models


class Cast(NamedTuple):
    teacher: str
    student: str  # the last that was promoted, or else the first
    control: str | None
    best: str


class Course:
    def __init__(self, stages: Stages, relabeller: Relabeller, settings: Settings, started: float) -> None:
        self._stages, self._relabeller, self._settings, self._started = stages, relabeller, settings, started
        self._shop, self._store = stages.shop, stages.shop.store

    def teach(self) -> Cast:
        stages, settings = self._stages, self._settings
        teacher = stages.record.teacher or self._first_teacher()
        student = judged = self._rounds(teacher)
        size = settings["finetune_size"] if student.promoted else None
        if size and (tuned := self._tuned("larger", student, size, "student", student.name)).promoted:
            judged = tuned
        control = None
        if settings["control"] and Images(self._store).class_counts():
            control = stages.on_labels("control", "control", self._for_control(student))
            if judged is not student:
                control = self._tuned("control larger", control, size, "control", None)
        return Cast(
            teacher, judged.name, control.name if control else None, judged.name if judged.promoted else teacher
        )

    def _first_teacher(self) -> str:
        stages, asked, minutes = self._stages, self._settings.for_teacher(), self._settings["minutes"]
        if minutes and "teacher" not in stages.record.plan:
            trial = stages.learner("trial", None, asked)
            affordable = recipe.TEACHER_SHARE * 60 * minutes / trial.pace()
            stages.settle("teacher", {"steps": max(1, min(trial.recipe.steps, int(affordable)))})
        teacher = stages.on_labels("teacher", "teacher", asked | stages.record.plan.get("teacher", {}))
        stages.update(teacher=teacher.name)
        return teacher.name

    def _rounds(self, teacher: str) -> Model:
        stages, settings, note = self._stages, self._settings, self._shop.reporter.note
        root = next(reversed(lineage.parents(self._store, self._store.catalog.find(Model, teacher))), None)
        scratch = root is not None and not root.pretrained
        warm = settings["warm"]
        if warm is None:  # pretrained weights are a better start than a teacher's; random ones are not
            warm = not settings["student"] and (scratch or not self._is_there(root))
        rounds, promoted = settings.rounds(self._shop.device.type, warm=warm), list[Model]()
        fresh = start_of(root) if root else {"model": teacher}
        for number in range(1, rounds + 1):
            start = {"init": teacher} if warm else fresh
            this = Round(stages, self._relabeller, settings, number, rounds, self._started)
            prepare = partial(this.prepare, teacher, settings.for_student(number, start))
            try:
                if settings["two_stage"]:
                    pretrained = stages.take(this.stage, "pretrained", prepare)
                    student = self._tuned(f"{this.stage} tuned", pretrained, None, "student", teacher)
                else:
                    student = stages.take(this.stage, "student", prepare, teacher)
            except NothingSelected:
                if not promoted:
                    raise
                note(f"None of {teacher}'s labels passes, so the run stops before round {number}.")
                break
            if not student.promoted:
                return promoted[-1] if promoted else student
            promoted.append(student)
            teacher, gain = student.name, stages.gain(student)
            if gain is not None and gain < recipe.FADED and number < rounds:
                note(f"The gain has faded, so the run stops after round {number} of {rounds}.")
                break
        return promoted[-1]

    def _is_there(self, root: Model | None) -> bool:
        """Whether the weights that a line of teachers began with can still be had."""
        with suppress(NslabelsError):
            return root is None or bool(models.resolve(self._store, root.origin))
        return False

    def _for_control(self, student: Model) -> dict[str, Any]:
        start, steps = control_course(self._store, student)
        taught = next(model for model in lineage.parents(self._store, student) if model.manifests)
        return self._settings.for_control(taught.recipe, start, steps)

    def _tuned(self, stage: str, model: Model, size: int | None, role: str, rival: str | None) -> Model:
        return self._stages.on_labels(stage, role, self._settings.for_tuning(model.name, model.recipe, size), rival)
