"""Several models side by side under stress, with the reference that their ratios are against."""

from collections.abc import Callable
from dataclasses import replace

import torch

from nslabels.errors import NslabelsError, listing
from nslabels.progress import Reporter
from nslabels.store import Store, lineage
from nslabels.store.records import Model, Robustness
from nslabels.vision import models
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import measures
from nslabels.vision.robustness.corruptions import ALEXNET_ERRORS
from nslabels.vision.robustness.measures import ErrorCounts, Row
from nslabels.vision.robustness.suites import Suite
from nslabels.vision.scoring import EvalSet, Score

ALEXNET = "AlexNet"


def first_teacher(store: Store, records: list[Model]) -> str | None:
    """Where the first of `records` that has teachers descends from. Imported predictions have no model to run."""
    for record in records:
        if loadable := [iteration for iteration in lineage.teaching(store, record) if iteration.teacher_digest]:
            stored = lineage.stored_model(store, loadable[-1].teacher_digest)
            return stored.name if stored else loadable[-1].teacher
    return None


class RobustnessEvaluator:
    """`results` gathers what it measures. The `reference` is one of the classifiers, by its place; None is AlexNet."""

    def __init__(
        self,
        store: Store,
        classifiers: list[Classifier],
        reference: int | None,
        prepare: Callable[[Classifier], Predictor],
        data: str,
        reporter: Reporter,
    ) -> None:
        self._classifiers, self._reference, self._data, self._reporter = classifiers, reference, data, reporter
        self._records = [models.record_of(store, classifier) for classifier in classifiers]
        self.predictors = list(map(prepare, classifiers))
        self.reference = ALEXNET if reference is None else classifiers[reference].name
        self.results: list[Robustness] = []

    def stress(self, trials: Suite) -> list[ErrorCounts]:
        tallies = measures.tally(trials, self.predictors, self._reporter)
        if self._reference is None:
            divisors = ALEXNET_ERRORS
        else:
            divisors = measures.normalisers(trials, tallies[self._reference], self.reference, self._reporter)
        if absent := [kind for kind in trials.standard if kind not in tallies[0].events]:
            self._reporter.note(
                f"The set lacks {len(absent)} of the benchmark's {len(trials.standard)} kinds ({listing(absent)}), "
                "so its mean is not comparable with published ones."
            )
        for place, (tally, record) in enumerate(zip(tallies, self._records, strict=True)):
            rows = measures.rows(trials, tally, divisors, record.recipe if record else None)
            self._keep(place, trials.suite, trials.images, self.reference, rows)
        return tallies

    def attack(self, exam: EvalSet, count: int, strengths: list[float], steps: int, seed: int) -> None:
        """Attack the first `count` models."""
        for place, predictor in enumerate(self.predictors[:count]):
            try:
                rows = measures.attack(exam, predictor, strengths, steps, seed, self._reporter)
            except torch.OutOfMemoryError:
                raise NslabelsError(
                    f"The attack ran out of memory. Lower --batch-size from {predictor.batch_size}."
                ) from None
            for row in rows:
                self._keep(place, "attack", len(exam.ids), None, [row])

    def with_figures(self, score: Score) -> Score:
        rows = [row for result in self.results if result.model == score.name for row in result.rows]
        firsts = {row["measure"]: row["value"] for row in reversed(rows)}
        mce, mfr, fgsm, pgd = map(firsts.get, ["mce", "mfr", "fgsm", "pgd"])
        return replace(score, mce=mce, mfr=mfr, fgsm=fgsm, pgd=pgd)

    def _keep(self, place: int, suite: str, images: int, reference: str | None, rows: list[Row]) -> None:
        name, digest = self._classifiers[place].name, self._classifiers[place].digest
        self.results.append(
            Robustness(
                model=name, digest=digest, data=self._data, suite=suite, images=images, reference=reference, rows=rows
            )
        )
