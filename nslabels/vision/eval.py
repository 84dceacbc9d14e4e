"""`eval`: accuracy and robustness on held-out images, and paired comparisons between models."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.io.table_reader import read_classes
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import as_tuple
from nslabels.options.evaluation import EvalOptions
from nslabels.progress import Reporter
from nslabels.relations.catalog import robustness_rows
from nslabels.stats import Comparison, wilson_interval
from nslabels.store import Store, failures
from nslabels.vision import eval_sets, scoring
from nslabels.vision import models as zoo
from nslabels.vision.device import pick_device, pick_precision
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import corruptions as corrupting
from nslabels.vision.robustness import published, suites
from nslabels.vision.robustness.evaluator import RobustnessEvaluator, first_teacher
from nslabels.vision.scoring import EvalSet, Score

_STRESSED = 1000  # images, by default: each costs 75 passes for corruptions and 186 for perturbations
_EPS = 2.0


@dataclass(frozen=True, kw_only=True)
class Evaluation(NotebookDisplay):
    split: str  # or the folder given as `data`
    images: int
    trained_on: int  # left out, because one of the models or an ancestor trained on them
    failed: int
    models: list[Score]
    comparisons: list[Comparison]  # each model after the first, against the first
    robustness: pa.Table | None = None  # the rows that the relation of this name gained
    notes: list[str] = field(default_factory=list)


def eval(options: EvalOptions) -> Evaluation:
    """Measure accuracy on held-out images. With several models, compare each with the first on the same images."""
    given = as_tuple(options.eps)
    strengths = list(dict.fromkeys(given)) or [_EPS] * options.attack
    opened = Store.open(options.store) if options.data is None else Store(options.store)
    reporter, chosen = Reporter(options.progress), pick_device(options.device)
    prepare = partial(
        Predictor,
        device=chosen,
        precision=pick_precision(options.precision, chosen),
        reporter=reporter,
        batch_size=options.batch_size,
    )
    if options.corruptions:
        corrupting.extra("imagecorruptions")
    if any(0 < each < 0.25 for each in given):
        reporter.note("--eps is on the 0 to 255 scale, where that is a very weak attack. For 8/255, give 8.")
    where = options.split if options.data is None else str(Path(options.data).expanduser().resolve())
    names = read_classes(options.classes) if options.classes else None
    found = None if options.data is None else published.read(Path(where), names, options.limit, options.seed, reporter)
    stressed, folder = (found, None) if isinstance(found, published.Stressed) else (None, found)

    classifiers = [zoo.load(opened, name) for name in as_tuple(options.models) or [None]]
    count, place = len(classifiers), None
    alexnet = stressed and not options.reference and eval_sets.is_imagenet_c(stressed, classifiers)
    if (options.corruptions or options.perturbations or stressed) and not alexnet:
        place = _with_reference(opened, classifiers, options.reference)

    if stressed:
        others = {"corruptions": options.corruptions, "perturbations": options.perturbations, "attack": strengths}
        others.pop(stressed.trials.suite)
        require(
            not any(others.values()),
            f"{options.data} has its own {stressed.trials.suite}, and no clean image to stress.",
        )
        classifiers = [eval_sets.for_folder(each, stressed.classes, reporter, only=False) for each in classifiers]
        panel = RobustnessEvaluator(opened, classifiers, place, prepare, where, reporter)
        result = _on_stressed(stressed, panel, count, where)
    else:
        exam, classifiers = eval_sets.choose(opened, options.split, where, folder, classifiers, reporter)
        panel = RobustnessEvaluator(opened, classifiers, place, prepare, where, reporter)
        exam, result = _on_clean(exam, classifiers[:count], prepare, reporter)
        if options.corruptions or options.perturbations or strengths:
            some = _sampled(exam, options.limit or _STRESSED, options.seed, reporter)
            for make in [suites.corrupted] * options.corruptions + [suites.perturbed] * options.perturbations:
                panel.stress(make(some, options.seed))
            if strengths:
                panel.attack(some, count, strengths, options.pgd_steps, options.seed)
    for measured in panel.results if opened.exists else []:
        opened.catalog.put(partial(replace, measured))
    robustness = robustness_rows(panel.results) if panel.results else None
    return replace(
        result, models=list(map(panel.with_figures, result.models)), robustness=robustness, notes=reporter.notes
    )


def _with_reference(store: Store, classifiers: list[zoo.Classifier], name: str | None) -> int:
    """The reference's place in `classifiers`, to which it is added if need be."""
    name = name or first_teacher(store, zoo.records_of(store, classifiers))
    if name is None:
        return 0
    reference, digests = zoo.load(store, name), [classifier.digest for classifier in classifiers]
    if reference.digest not in digests:
        classifiers.append(reference)
    return [*digests, reference.digest].index(reference.digest)


def _on_stressed(stressed: published.Stressed, panel: RobustnessEvaluator, count: int, where: str) -> Evaluation:
    """The versions of one image are not independent. So intervals go by the images, and no pairs are compared."""
    images, scores = stressed.trials.images, []
    for predictor, tally in zip(panel.predictors, panel.stress(stressed.trials)[:count], strict=False):
        score = scoring.score(predictor.classifier, np.concatenate(tally.truth), np.concatenate(tally.labels), None)
        scores.append(replace(score, interval=wilson_interval(round(score.accuracy * images), images)))
    return Evaluation(split=where, images=images, trained_on=0, failed=0, models=scores, comparisons=[])


def _on_clean(
    exam: EvalSet, classifiers: list[zoo.Classifier], prepare: Callable[[zoo.Classifier], Predictor], reporter: Reporter
) -> tuple[EvalSet, Evaluation]:
    """With the exam less its unreadable images."""
    result = scoring.score_models(exam, classifiers, prepare, reporter, reuse=False)
    if not result.scores:
        raise failures.lost(result.failures)
    if result.failures:
        reporter.note(failures.describe(result.failures))
        if exam.store:
            failures.update(exam.store, result.failures)
    return result.eval_set, Evaluation(
        split=exam.name,
        images=len(result.eval_set.ids),
        trained_on=exam.trained_on,
        failed=result.unreadable,
        models=result.scores,
        comparisons=[result.compare(model, 0) for model in range(1, len(classifiers))],
    )


def _sampled(exam: EvalSet, limit: int, seed: int, reporter: Reporter) -> EvalSet:
    rows = published.sample(len(exam.ids), limit, seed)
    if len(rows) < len(exam.ids):
        reporter.note(f"Robustness is measured on {len(rows):,} of the {len(exam.ids):,} images. --limit sets that.")
    return replace(exam, ids=exam.ids[rows], truth=exam.truth[rows])
