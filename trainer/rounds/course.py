"""The stages of a run, in order. Each ends in a stored model, and a resumed run skips those that have ended."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nslabels.store import model_files
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.records import Iteration, Manifest, Model, Run
from nslabels.trainer import promotion, remarks
from nslabels.trainer.learner import Learner, Workshop
from nslabels.trainer.rounds import settings as recipe
from nslabels.trainer.rounds.relabelling import Relabeller
from nslabels.trainer.rounds.settings import Settings
from nslabels.vision import models


class Course:
    """Every rank takes it. `seconds` is the time that this process has spent on each kind of stage."""

    def __init__(self, shop: Workshop, record: Run, settings: Settings, started: float) -> None:
        self._shop, self.record, self._settings, self._started = shop, record, settings, started
        self._store = shop.store
        self.relabeller = Relabeller(shop, record.after_iteration, settings["precision"], settings["compile"])
        self.seconds: dict[str, float] = defaultdict(float)
        images = Images(shop.store)
        self._to_label, self._has_labels = images.table.count_rows(TO_LABEL), bool(images.class_counts())
        self._in_domain = self._has_labels and settings["in_domain"] is not False
        self._continuing: dict[str, bool] = {}
        self._pool = images.table.count_rows("selectable")

    def teach(self) -> tuple[str, str, str | None, str]:
        """The names of the teacher, the student to judge, its control, and the best model."""
        settings = self._settings
        best = teacher = self.record.teacher or self._first_teacher()
        warm, scratch = settings["warm"], self._is_from_scratch(teacher)
        if warm is None:  # pretrained weights are a better start than a teacher's; random ones are not
            warm = not settings["student"] and scratch
        self._continuing = {"as_from_scratch": warm and scratch}
        rounds, line = settings.rounds(self._shop.device.type, warm=warm), list[Model]()
        for number in range(1, rounds + 1):
            taught = student = self._round(number, rounds, best, warm)
            if settings["two_stage"]:
                student = self._tuned(f"round {number} tuned", taught, None, "student", best)
            if student.promoted or not line:
                line, judged = [*line, taught] if warm else [taught], student
            if not student.promoted:
                break
            best, gain = student.name, self.record.stages[f"round {number}" + " tuned" * settings["two_stage"]]["gain"]
            if gain is not None and gain < recipe.FADED and number < rounds:
                self._shop.reporter.note(f"The gain has faded, so the run stops after round {number} of {rounds}.")
                break

        size = None
        if settings["finetune_size"] and judged.promoted:
            tuned = self._tuned("larger", judged, settings["finetune_size"], "student", best)
            if tuned.promoted:
                judged, best, size = tuned, tuned.name, settings["finetune_size"]
        control = self._control(line, size) if settings["control"] and self._has_labels else None
        return teacher, judged.name, control.name if control else None, best

    def _is_from_scratch(self, name: str) -> bool:
        model = self._store.catalog.find(Model, name)
        while model and model.parent:
            model = self._store.catalog.get(Model, model.parent)
        return model is not None and not model.pretrained

    def _first_teacher(self) -> str:
        asked = self._settings.for_teacher()
        if self._settings["minutes"] and "teacher" not in self.record.plan:
            trial = self._learner("trial", None, asked)
            affordable = recipe.TEACHER_SHARE * 60 * self._settings["minutes"] / trial.pace()
            self._plan("teacher", {"steps": max(1, min(trial.recipe.steps, int(affordable)))})
        model = self._stage(
            "teacher", "teacher", lambda: self._plain("teacher", asked | self.record.plan.get("teacher", {}))
        )
        self._update(teacher=model.name)
        return model.name

    def _round(self, number: int, rounds: int, teacher: str, warm: bool) -> Model:
        stage, settings, relabeller = f"round {number}", self._settings, self.relabeller
        asked = settings.for_student(number, teacher if warm else None) | self._continuing

        def prepare() -> tuple[Learner, Callable[[], None]]:
            before = relabeller.seconds
            iteration = relabeller.label(models.load(self._store, teacher), distances=number == 1 and self._in_domain)
            labelling = relabeller.seconds - before
            # With a single manifest there is no later chance to trust more.
            single = rounds == 1 and settings["relabels"] == 1
            first = relabeller.select(iteration, self._selection(0.7 if single else (number - 1) / rounds))
            if settings["minutes"] and stage not in self.record.plan:
                self._plan(stage, self._budget(self._learner("trial", first, asked), labelling, rounds - number + 1))
            planned = self.record.plan.get(stage, {})
            learner = self._learner(stage, first, asked | {name: planned[name] for name in planned.keys() & {"steps"}})
            steps, passes = learner.recipe.steps, learner.recipe.steps * learner.recipe.batch_size / self._to_label
            # A pass in training costs three in inference, so this keeps relabelling under a quarter of the work.
            count = (
                settings["relabels"]
                or planned.get("relabels")
                or recipe.relabels(steps, passes - 1, self._shop.device.type)
            )
            return learner, lambda: self._relabelling(learner, first, recipe.ends(steps, count), number, rounds)

        if settings["two_stage"]:
            return self._stage(stage, "pretrained", prepare)
        return self._stage(stage, "student", prepare, teacher)

    def _relabelling(self, learner: Learner, first: Manifest, ends: list[int], number: int, rounds: int) -> None:
        """Train one student, whose own moving average writes the labels for each stretch after the first."""
        relabeller, catalog = self.relabeller, self._store.catalog
        self._shop.reporter.note(f"Round {number} of {rounds}, on {len(ends):,} labellings of the pool.")
        for place, until in enumerate(ends):
            if until <= learner.done:
                continue
            manifest = first
            if place:
                if learner.until == until:  # it was stopped in this stretch
                    iteration = catalog.get(Iteration, catalog.get(Manifest, learner.manifests[-1]).iteration)
                else:
                    teacher = learner.classifier(f"run {self.record.number}, round {number}, step {learner.done}")
                    relabeller.expect(teacher, self._to_label * len(ends) * rounds)
                    iteration = relabeller.label(teacher, snapshot=learner.manifests[0])
                    if (accuracy := relabeller.val_accuracy(iteration)) is not None:
                        learner.meter.record(learner.done, "val_accuracy", accuracy)
                through = (number - 1 + place / (len(ends) - 1)) / rounds
                manifest = relabeller.select(iteration, self._selection(through))
            if learner.until != until:
                learner.meter.record(learner.done, "selected", manifest.images)
            learner.learn(manifest, until)

    def _selection(self, through: float) -> dict[str, Any]:
        return self._settings.selection(through) | {"in_domain": self._in_domain}

    def _budget(self, trial: Learner, labelling: float, rounds: int) -> dict[str, int]:
        """The steps and relabellings that fit one of the `rounds` that are left. One pass took `labelling` seconds."""
        settings, step = self._settings, trial.pace()
        labelling = max(labelling, step / trial.recipe.batch_size / 4 * self._to_label)
        scoring = 4 * labelling / self._to_label * trial.images.table.count_rows("split IN ('val', 'test')")
        left = 60 * settings["minutes"] - (time.monotonic() - self._started) - scoring
        # The control has the steps of these rounds too, in batches that are often smaller.
        step *= 1 + 0.8 * settings["control"] * self._has_labels + 0.2 * bool(settings["two_stage"])
        step *= 1 + 0.2 * ((settings["finetune_size"] or 0) / trial.recipe.img_size) ** 2
        each = left / rounds
        fitting = recipe.RELABELLING_SHARE * each / labelling
        count = settings["relabels"] or recipe.relabels(int(each / step), fitting, self._shop.device.type)
        steps = int((each - count * labelling) / step)
        if steps < 10:
            self._shop.reporter.note(
                f"--minutes {settings['minutes']:g} is too short for this data: the run takes longer."
            )
        return {"steps": max(10, steps), "relabels": count}

    def _control(self, line: list[Model], size: int | None) -> Model:
        """`line` is the students that continued one another. It takes all their steps, from the first one's start."""
        first = line[0]
        start = {"init": first.origin} if first.pretrained else {"model": first.origin, "init": "scratch"}
        asked = self._settings.for_control(first.recipe, start, sum(model.recipe["steps"] for model in line))
        control = self._stage("control", "control", lambda: self._plain("control", asked | self._continuing))
        return self._tuned("control larger", control, size, "control", None) if size else control

    def _tuned(self, stage: str, model: Model, size: int | None, role: str, rival: str | None) -> Model:
        asked = self._settings.for_tuning(model.name, model.recipe, size)
        return self._stage(stage, role, lambda: self._plain(stage, asked), rival)

    def _plain(self, stage: str, asked: dict[str, Any]) -> tuple[Learner, Callable[[], None]]:
        learner = self._learner(stage, None, asked)
        return learner, lambda: learner.learn(None, learner.recipe.steps)

    def _learner(self, stage: str, manifest: Manifest | None, asked: dict[str, Any]) -> Learner:
        number, folder = self.record.number, self._settings["tensorboard"]
        board = folder and os.path.join(folder, f"run {number} {stage}".replace(" ", "-"))
        return Learner(
            self._shop, manifest, asked, ["run", number, stage], pool=self._pool if manifest else None, board=board
        )

    def _stage(
        self, stage: str, role: str, prepare: Callable[[], tuple[Learner, Callable[[], None]]], rival: str | None = None
    ) -> Model:
        """A teacher is promoted, and so is a student that is no worse than its `rival` on val."""
        shop, store = self._shop, self._store
        if stage not in self.record.stages:
            learner, learn = prepare()
            saved = shop.lead(lambda: model_files.unreported(store, learner.job))
            if saved is None:
                remarks.announce(learner, shop)
                learn()
            self.seconds["student" if role == "pretrained" else role] += learner.meter.seconds

            def conclude() -> dict[str, Any]:
                model = saved or learner.save(None, role, self.record.number)
                learner.close()
                accuracy, pair = promotion.score(store, model, rival, shop.device, shop.reporter)
                worse = pair is not None and pair.difference < 0
                promotion.record(store, model, accuracy, promoted=role in ("teacher", "student") and not worse)
                if accuracy is not None:
                    shop.reporter.note(f"{model.name} has {accuracy:.1%} on val.")
                if pair and worse:
                    shop.reporter.note(promotion.rejection(pair))
                return {"model": model.name, "gain": pair and pair.difference}

            self._update(stages=self.record.stages | {stage: shop.lead(conclude)})
        name = self.record.stages[stage]["model"]
        shop.lead(lambda: model_files.release(store, name))
        return store.catalog.get(Model, name)

    def _plan(self, stage: str, settled: dict[str, int]) -> None:
        """What depends on the clock is settled once, by the lead, and recorded."""
        self._update(plan=self.record.plan | {stage: settled})

    def _update(self, **changes: Any) -> None:
        self.record = self._shop.lead(lambda: self._store.catalog.put(lambda: replace(self.record, **changes)))
