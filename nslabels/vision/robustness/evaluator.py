"""Measuring several models' robustness side by side, against one reference model."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from nslabels.errors import NslabelsError, listing
from nslabels.progress import Reporter
from nslabels.store import Store, lineage
from nslabels.store.records import Model, Robustness
from nslabels.vision import models
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.hardware import hardware, is_out_of_memory
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import measures
from nslabels.vision.robustness.corruptions import ALEXNET_ERRORS
from nslabels.vision.robustness.measures import ErrorCounts, Row
from nslabels.vision.robustness.suites import Suite
from nslabels.vision.scoring import Score

ALEXNET = "AlexNet"


def with_reference(store: Store, classifiers: list[Classifier], name: str | None) -> tuple[list[Classifier], int]:
    """Return the classifiers, with the reference added if it is not one of them, and its index.

    By default it is the first teacher behind them, or else the first of them.
    """
    name = name or _first_teacher(store, models.records_of(store, classifiers))
    if name is None:
        return classifiers, 0
    reference = models.load(store, name)
    digests = [classifier.digest for classifier in classifiers]
    if reference.digest in digests:
        return classifiers, digests.index(reference.digest)
    return [*classifiers, reference], len(classifiers)


def _first_teacher(store: Store, records: list[Model]) -> str | None:
    """Return the model that the first student among `records` descends from. Imported predictions have none."""
    for record in records:
        if loadable := [iteration for iteration in lineage.teaching(store, record) if iteration.teacher_digest]:
            stored = lineage.stored_model(store, loadable[-1].teacher_digest)
            return stored.name if stored else loadable[-1].teacher
    return None


class RobustnessEvaluator:
    """This gathers what it measures in `results`. `reference` is an index into the classifiers, or None for AlexNet."""

    def __init__(
        self,
        store: Store,
        classifiers: list[Classifier],
        reference: int | None,
        make_predictor: Callable[[Classifier], Predictor],
        data: str,
        reporter: Reporter,
    ) -> None:
        self._store = store
        self._classifiers = classifiers
        self._reference = reference
        self._make_predictor = make_predictor
        self._data = data
        self._reporter = reporter
        self.results: list[Robustness] = []

    def run(self, suite: Suite) -> list[ErrorCounts]:
        """Run every model on a suite, and return each one's counts."""
        counts = measures.count_errors(suite, self._predictors, self._reporter)
        if self._reference is None:
            reference = ALEXNET
            divisors = ALEXNET_ERRORS
        else:
            reference = self._classifiers[self._reference].name
            divisors = measures.reference_rates(suite, counts[self._reference], reference, self._reporter)
        if absent := [kind for kind in suite.standard if kind not in counts[0].events]:
            self._reporter.note(
                f"The set lacks {len(absent)} of the benchmark's {len(suite.standard)} kinds ({listing(absent)}), "
                "so its mean is not comparable with published ones."
            )
        for classifier, errors in zip(self._classifiers, counts, strict=True):
            rows = measures.rows(suite, errors, divisors, models.record_of(self._store, classifier))
            self._add(classifier, suite.name, suite.images, reference, rows)
        return counts

    def attack(self, eval_set: EvalSet, count: int, strengths: list[float], steps: int, seed: int) -> None:
        """Attack the first `count` models."""
        for predictor in self._predictors[:count]:
            try:
                with hardware(predictor.device).true_fp32():
                    rows = measures.attack(eval_set, predictor, strengths, steps, seed, self._reporter)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise NslabelsError(
                    f"The attack ran out of memory. Lower --batch-size from {predictor.batch_size}."
                ) from None
            for row in rows:
                self._add(predictor.classifier, "attack", len(eval_set.ids), None, [row])

    def with_figures(self, score: Score) -> Score:
        """Return a score with its model's robustness figures. Those of attacks are at the first strength."""
        rows = [row for result in self.results if result.model == score.name for row in result.rows]
        first = {row["measure"]: row["value"] for row in reversed(rows)}
        return replace(score, mce=first.get("mce"), mfr=first.get("mfr"), fgsm=first.get("fgsm"), pgd=first.get("pgd"))

    @cached_property
    def _predictors(self) -> list[Predictor]:
        return [self._make_predictor(classifier) for classifier in self._classifiers]

    def _add(self, classifier: Classifier, suite: str, images: int, reference: str | None, rows: list[Row]) -> None:
        self.results.append(
            Robustness(
                model=classifier.name,
                digest=classifier.digest,
                data=self._data,
                suite=suite,
                images=images,
                reference=reference,
                rows=rows,
            )
        )
