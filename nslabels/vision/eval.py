"""`eval`: accuracy and robustness on held-out images, and paired comparisons between models."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from nslabels import fs
from nslabels.errors import require
from nslabels.io.class_files import read_class_table
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import as_tuple
from nslabels.options.evaluation import EvalOptions
from nslabels.progress import Reporter
from nslabels.relations.catalog import robustness_rows
from nslabels.sources.entries import ReadOptions
from nslabels.stats import Comparison, wilson_interval
from nslabels.store import Store, failures
from nslabels.store.images import Images
from nslabels.store.model_files import white_levels
from nslabels.vision import eval_sets, models, scoring
from nslabels.vision.class_names import imagenet_names, imagenet_spellings, spelt_like
from nslabels.vision.device import pick_device, pick_precision
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor
from nslabels.vision.robustness import corruptions, published, suites
from nslabels.vision.robustness.evaluator import RobustnessEvaluator, with_reference
from nslabels.vision.robustness.published import CIFAR_CLASSES, Benchmark
from nslabels.vision.scoring import Score

_ROBUSTNESS_IMAGES = 1000  # by default: each costs 75 passes for corruptions and 186 for perturbations
_WEAK_EPS = 0.25


@dataclass(frozen=True, kw_only=True)
class Evaluation(NotebookDisplay):
    split: str  # or what was given as `data`
    images: int
    trained_on: int  # left out, because one of the models or an ancestor trained on them
    failed: int
    models: list[Score]
    comparisons: list[Comparison]  # each model after the first, against the first
    robustness: pa.Table | None = None  # the rows that the relation of this name gained
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Return whether anything was scored. Nothing is if the models have seen every image."""
        return self.images > 0


@dataclass(frozen=True)
class _Context:
    options: EvalOptions
    store: Store
    device: torch.device
    precision: str
    reporter: Reporter

    @property
    def make_predictor(self) -> Callable[[Classifier], Predictor]:
        return partial(
            Predictor,
            device=self.device,
            precision=self.precision,
            reporter=self.reporter,
            batch_size=self.options.batch_size,
            compile=self.options.compile,
        )


@torch.inference_mode(False)  # attacks need gradients, which weights loaded in a notebook's inference mode can't give
def eval(options: EvalOptions) -> Evaluation:
    """Measure accuracy on held-out images. With several models, compare each with the first on the same images."""
    store = Store.open(options.store) if options.data is None else Store(options.store)
    reporter = Reporter(options.progress)
    device = pick_device(options.device)
    ctx = _Context(options, store, device, pick_precision(options.precision, device), reporter)
    if options.corruptions:
        corruptions.extra("imagecorruptions")
    if any(0 < eps < _WEAK_EPS for eps in options.strengths):
        reporter.note("--eps is on the 0 to 255 scale, where that is a very weak attack. For 8/255, give 8.")

    data = None if options.data is None else _read_data(ctx, fs.resolve(options.data))
    classifiers = [models.load(store, name) for name in as_tuple(options.models) or [None]]
    if isinstance(data, Benchmark):
        result = _on_benchmark(ctx, data, classifiers)
    else:
        result = _on_clean_images(ctx, data, classifiers)
    return replace(result, notes=reporter.notes)


def _read_data(ctx: _Context, location: str) -> Benchmark | EvalSet:
    options = ctx.options
    require(
        fs.is_remote(location) or Path(location).exists(),
        f"There is no folder or file {location}. --data takes a labelled folder, a list or a published test set.",
    )
    if benchmark := published.read(Path(location), options.classes, options.limit, options.seed, ctx.reporter):
        return benchmark
    reading = ReadOptions(
        needs_labels=True,
        by_split=True,
        classes=read_class_table(options.classes) if options.classes else None,
        image_column=options.image_column,
        label_column=options.label_column,
        labels_from=None if options.labels_from is None else os.fspath(options.labels_from),
        class_level=options.class_level,
        label_pattern=options.label_pattern,
        root=None if options.root is None else os.fspath(options.root),
    )
    whites = white_levels(ctx.store, next(iter(as_tuple(options.models)), None))
    return eval_sets.from_source(ctx.store, location, reading, options.split, whites, ctx.reporter)


def _on_clean_images(ctx: _Context, data: EvalSet | None, classifiers: list[Classifier]) -> Evaluation:
    """Score the models on `data` or else on the split, and then under whatever stress is asked for."""
    options = ctx.options
    count = len(classifiers)
    reference = None
    if options.corruptions or options.perturbations:
        classifiers, reference = with_reference(ctx.store, classifiers, options.reference)
    eval_set = _unseen_images(ctx, data, classifiers)
    if not len(eval_set.ids):
        return Evaluation(
            split=eval_set.name, images=0, trained_on=eval_set.trained_on, failed=0, models=[], comparisons=[]
        )
    if data is None:
        for classifier in classifiers:
            eval_sets.check_classes(classifier, set(eval_set.truth), f"the {eval_set.name}", ctx.reporter)
    else:
        labels = sorted(set(data.truth) - {""})
        classifiers = [_restricted(ctx, _renamed(each, labels, ctx.reporter), labels) for each in classifiers]

    candidates = [scoring.Candidate.of(ctx.store, classifier) for classifier in classifiers[:count]]
    scored = scoring.score_models(eval_set, candidates, ctx.make_predictor, ctx.precision, ctx.reporter, reuse=False)
    if not scored.scores:
        raise failures.lost(scored.failures)
    if scored.failures:
        ctx.reporter.note(failures.describe(scored.failures))
        if eval_set.store and eval_set.store.writable:
            failures.update(eval_set.store, scored.failures)
    result = Evaluation(
        split=eval_set.name,
        images=len(scored.eval_set.ids),
        trained_on=eval_set.trained_on,
        failed=scored.unreadable,
        models=scored.scores,
        comparisons=[scored.compare(model, 0) for model in range(1, count)],
    )
    if not (options.corruptions or options.perturbations or options.strengths):
        return result

    evaluator = RobustnessEvaluator(ctx.store, classifiers, reference, ctx.make_predictor, eval_set.name, ctx.reporter)
    sample = _sample(scored.eval_set, options.limit or _ROBUSTNESS_IMAGES, options.seed, ctx.reporter)
    if options.corruptions:
        evaluator.run(suites.corrupted(sample, options.seed))
    if options.perturbations:
        evaluator.run(suites.perturbed(sample, options.seed))
    if options.strengths:
        evaluator.attack(sample, count, options.strengths, options.pgd_steps, options.seed)
    return _with_robustness(ctx.store, result, evaluator)


def _unseen_images(ctx: _Context, data: EvalSet | None, classifiers: list[Classifier]) -> EvalSet:
    """Return the images of `data`, or else of the split, that no model has trained on in any form."""
    records = models.records_of(ctx.store, classifiers)
    if data is None:
        eval_set = eval_sets.from_split(Images(ctx.store), ctx.options.split, records, ctx.reporter)
        hint = f"`nslabels add FOLDER --as {eval_set.name}`"
    else:
        eval_set = eval_sets.without_trained_on(data, ctx.store, records, ctx.reporter)
        hint = "another --data"
    eval_sets.note_trained_on(eval_set, ctx.reporter)
    if not len(eval_set.ids):
        require(eval_set.trained_on, f"There are no {eval_set.name} images. Add some with {hint}.")
        ctx.reporter.note(f"That leaves nothing to score. Add other images with {hint}.")
    return eval_set


def _with_robustness(store: Store, result: Evaluation, evaluator: RobustnessEvaluator) -> Evaluation:
    """Return the result with the evaluator's figures, which are also stored if they can be."""
    if store.exists and store.writable:
        for record in evaluator.results:
            store.catalog.put(partial(replace, record))
    scores = [evaluator.with_figures(score) for score in result.models]
    return replace(result, models=scores, robustness=robustness_rows(evaluator.results))


def _on_benchmark(ctx: _Context, benchmark: Benchmark, classifiers: list[Classifier]) -> Evaluation:
    """Score the models on a set that is corrupted or perturbed already.

    The versions of one image are not independent. So intervals go by the images, and no pairs are compared.
    """
    options = ctx.options
    suite = benchmark.suite
    asked = {"corruptions": options.corruptions, "perturbations": options.perturbations, "attack": options.strengths}
    require(
        not any(value for name, value in asked.items() if name != suite.name),
        f"{options.data} has its own {suite.name}, and no clean image to stress.",
    )
    count = len(classifiers)
    reference = None
    if options.reference or not _is_imagenet_c(benchmark, classifiers):
        classifiers, reference = with_reference(ctx.store, classifiers, options.reference)
    classifiers = [_renamed(each, benchmark.classes, ctx.reporter) for each in classifiers]

    location = fs.resolve(str(options.data))
    evaluator = RobustnessEvaluator(ctx.store, classifiers, reference, ctx.make_predictor, location, ctx.reporter)
    scores = []
    for classifier, counts in zip(classifiers[:count], evaluator.run(suite), strict=False):
        score = scoring.score(classifier, np.concatenate(counts.truth), np.concatenate(counts.labels), None)
        scores.append(replace(score, interval=wilson_interval(round(score.accuracy * suite.images), suite.images)))
    result = Evaluation(split=location, images=suite.images, trained_on=0, failed=0, models=scores, comparisons=[])
    return _with_robustness(ctx.store, result, evaluator)


def _is_imagenet_c(benchmark: Benchmark, classifiers: list[Classifier]) -> bool:
    """Return whether AlexNet's published errors are the ones to divide by."""
    wordnet = set(imagenet_names())
    return (
        benchmark.suite.name == "corruptions"
        and set(benchmark.classes) <= wordnet
        and all(set(_spelt_like(each.classes, sorted(wordnet))) == wordnet for each in classifiers)
    )


def _renamed(classifier: Classifier, labels: list[str], reporter: Reporter) -> Classifier:
    """Return the classifier with its classes spelt as a set outside the store spells them."""
    renamed = classifier.with_classes(_spelt_like(classifier.classes, labels))
    eval_sets.check_classes(renamed, set(labels), "the data's", reporter)
    return renamed


def _spelt_like(classes: list[str], labels: list[str]) -> list[str]:
    """Return a model's classes in the spelling of `labels`. ImageNet's have several; CIFAR-10's may be numbers."""
    wanted = set(labels)
    aliases = {name: wordnet_id for wordnet_id, name in imagenet_names().items() if wordnet_id in wanted}
    if labels == CIFAR_CLASSES:
        aliases |= {str(number): name for number, name in enumerate(CIFAR_CLASSES)}
    return [aliases.get(name, name) for name in spelt_like(classes, labels)]


def _restricted(ctx: _Context, classifier: Classifier, labels: list[str]) -> Classifier:
    """Return the classifier with only these classes, if that is asked for or is the convention, as on ImageNet-A."""
    restrict = ctx.options.restrict_classes
    if restrict is None:
        restrict = bool(imagenet_spellings(classifier.classes))
    shared = set(labels) & set(classifier.classes)
    if not restrict or len(shared) == len(classifier.classes):
        return classifier
    require(
        len(shared) > 1,
        f"The data has only one class of {classifier.name}'s, so no answer could be wrong. Add --no-restrict-classes.",
    )
    ctx.reporter.note(
        f"{classifier.name} chooses among the data's {len(shared):,} of its {len(classifier.classes):,} classes."
    )
    return classifier.with_classes([name if name in shared else None for name in classifier.classes])


def _sample(eval_set: EvalSet, limit: int, seed: int, reporter: Reporter) -> EvalSet:
    count = len(eval_set.ids)
    if limit < count:
        reporter.note(f"Robustness is measured on {limit:,} of the {count:,} images. --limit sets that.")
    return eval_set.take(published.sample(count, limit, seed))
