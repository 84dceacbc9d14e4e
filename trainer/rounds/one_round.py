"""One student's training. Its teacher labels the pool for the first stretch, its own moving average for the rest."""

import time
from typing import Any

from nslabels.selection.filters import NothingSelected
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.records import Iteration, Manifest
from nslabels.trainer.learner import Learner
from nslabels.trainer.rounds import settings as recipe
from nslabels.trainer.rounds.control import unmatched
from nslabels.trainer.rounds.relabelling import Relabeller
from nslabels.trainer.rounds.settings import Settings
from nslabels.trainer.rounds.stages import Prepared, Stages
from nslabels.vision import models

_ONLY_MANIFEST = 0.7  # how far through a run it counts as, since there is no later chance to trust more
_MIN_STEPS = 10


class Round:
    """Round `number` of `rounds`, in a run that `started` at that time."""

    def __init__(
        self, stages: Stages, relabeller: Relabeller, settings: Settings, number: int, rounds: int, started: float
    ) -> None:
        self._stages, self._relabeller, self._settings, self._shop = stages, relabeller, settings, stages.shop
        self._number, self._rounds, self._started, self.stage = number, rounds, started, f"round {number}"
        images = Images(self._shop.store)
        self._to_label, self._pool = images.table.count_rows(TO_LABEL), images.table.count_rows("selectable")
        self._has_labels = bool(images.class_counts())

    def prepare(self, teacher: str, asked: dict[str, Any]) -> Prepared:
        stages, settings, relabeller = self._stages, self._settings, self._relabeller
        before = relabeller.seconds
        features = self._number == 1 or settings.mentions("distance")
        iteration = relabeller.label(models.load(self._shop.store, teacher), features=features)
        labelling, only = relabeller.seconds - before, self._rounds == 1 and settings["relabels"] == 1
        first = self._select(iteration, _ONLY_MANIFEST if only else 0)
        if settings["minutes"] and self.stage not in stages.record.plan:
            stages.settle(self.stage, self._budget(stages.learner("trial", first, asked, self._pool), labelling))
        planned = stages.record.plan.get(self.stage, {})
        learner = stages.learner(
            self.stage, first, asked | {key: planned[key] for key in planned.keys() & {"steps"}}, self._pool
        )

        # A pass in training costs three in inference, so this keeps relabelling under a quarter of the work.
        steps = learner.recipe.steps
        affordable = recipe.relabels(
            steps, steps * learner.recipe.batch_size / self._to_label - 1, self._shop.device.type
        )
        ends = recipe.ends(steps, settings["relabels"] or planned.get("relabels") or affordable)
        if self._rounds == len(ends) == 1:
            first = self._select(iteration, _ONLY_MANIFEST)
        return learner, lambda: self._teach(learner, first, ends)

    def _teach(self, learner: Learner, first: Manifest, ends: list[int]) -> None:
        self._shop.reporter.note(f"Round {self._number} of {self._rounds}. Labellings of the pool: {len(ends):,}.")
        for place, until in enumerate(ends):
            if until > learner.done:
                manifest = self._relabelled(learner, ends, place) if place else first
                if learner.until != until:
                    learner.meter.record(learner.done, "selected", manifest.images)
                learner.learn(manifest, until)

    def _relabelled(self, learner: Learner, ends: list[int], place: int) -> Manifest:
        relabeller, catalog = self._relabeller, self._shop.store.catalog
        last = catalog.get(Manifest, learner.manifests[-1])
        iteration = catalog.get(Iteration, last.iteration)
        if learner.until != ends[place] or iteration.removed:  # else it was stopped in this stretch
            teacher = learner.classifier(f"run {self._stages.record.number}, {self.stage}, step {learner.done}")
            relabeller.expect(teacher, self._to_label * len(ends) * self._rounds)
            iteration = relabeller.label(teacher, learner.manifests[0], features=self._settings.mentions("distance"))
            if (accuracy := relabeller.val_accuracy(iteration)) is not None:
                learner.meter.record(learner.done, "val_accuracy", accuracy)
        try:
            return self._select(iteration, place / (len(ends) - 1))
        except NothingSelected:
            self._shop.reporter.note(
                f"Nothing in iteration {iteration.number} passes, so the last manifest serves again."
            )
            return last

    def _select(self, iteration: Iteration, through: float) -> Manifest:
        """`through` this round, from 0 to 1."""
        options = self._settings.selection((self._number - 1 + through) / self._rounds)
        options["in_domain"] = self._has_labels and self._settings["in_domain"] is not False
        if (
            iteration.previous is None
            and options["predicate"]
            and self._settings.mentions("prev_label|prev_conf|flips")
        ):
            options["predicate"] = f"(\n{options['predicate']}\n) IS NOT FALSE"  # there is nothing to agree with yet
        return self._relabeller.select(iteration, options)

    def _budget(self, trial: Learner, labelling: float) -> dict[str, int]:
        """The steps and relabellings that fit this round's share of the time. One pass took `labelling` seconds."""
        settings, step = self._settings, trial.pace()
        labelling = max(labelling, step / trial.recipe.batch_size / 4 * self._to_label)
        scoring = 4 * labelling / self._to_label * trial.images.table.count_rows("split IN ('val', 'test')")
        left = 60 * settings["minutes"] - (time.monotonic() - self._started) - scoring
        if settings["control"] and self._has_labels and trial.origin.pretrained:
            left -= step * sum(model.recipe["steps"] for model in unmatched(self._shop.store, trial.origin.record)[0])
        step *= (1 + settings["control"] * self._has_labels) * (1 + recipe.TUNING * settings["two_stage"])
        step *= 1 + recipe.TUNING * ((settings["finetune_size"] or 0) / trial.recipe.img_size) ** 2
        ours = left / (self._rounds - self._number + 1)
        fitting = recipe.RELABELLING_SHARE * ours / labelling
        count = settings["relabels"] or recipe.relabels(int(ours / step), fitting, self._shop.device.type)
        steps = int((ours - count * labelling) / step)
        if steps < _MIN_STEPS:
            self._shop.reporter.note(
                f"--minutes {settings['minutes']:g} is too short for this data, so it takes longer."
            )
        return {"steps": max(_MIN_STEPS, steps), "relabels": count}
