"""Scoring classifiers on labelled images."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.stats import Comparison, calibration_error, compare, wilson_interval
from nslabels.store import Store, features, model_card, predictions
from nslabels.store.failures import Failure, describe
from nslabels.store.images import Images
from nslabels.store.labels import class_index_map
from nslabels.store.records import ClassList, Grouping, Model
from nslabels.thresholds import Threshold, find_threshold
from nslabels.vision import models
from nslabels.vision.class_names import current_names
from nslabels.vision.device import pick_precision
from nslabels.vision.eval_sets import EvalSet, from_split
from nslabels.vision.label_sources import LinearHead
from nslabels.vision.merged_head import is_merged
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor

_FEATURE_ROWS = 8192  # at a time


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A candidate is a model to score. Its network is loaded only if stored predictions and features won't do."""

    name: str
    classes: list[str]
    digest: str
    record: Model | None
    merged: bool  # whether classes of its own have been merged or dropped
    load: Callable[[], Classifier]

    @classmethod
    def of(cls, store: Store, classifier: Classifier) -> "Candidate":
        return cls(
            name=classifier.name,
            classes=classifier.classes,
            digest=classifier.digest,
            record=models.record_of(store, classifier),
            merged=is_merged(classifier.network),
            load=lambda: classifier,
        )

    @classmethod
    def named(cls, store: Store, name: str) -> "Candidate":
        load = partial(models.load, store, name)
        if record := store.catalog.find(Model, name):
            classes = store.catalog.get(ClassList, record.classes).names
            if current_names(classes, store) == classes:
                return cls(name=name, classes=classes, digest=record.digest, record=record, merged=False, load=load)
        return cls.of(store, load())


@dataclass(frozen=True)
class Predictions:
    """These are one model's top class and its probability, for each image of an evaluation set."""

    labels: NDArray[np.object_]
    confs: NDArray[np.float32]  # NaN for an image that could not be read
    failures: list[Failure]


@dataclass(frozen=True, kw_only=True)
class Score:
    """These are one model's figures. Accuracies are fractions, and the last four are None unless asked for."""

    name: str
    accuracy: float
    interval: tuple[float, float]  # 95%
    balanced_accuracy: float  # the mean recall of the classes that have images
    macro_f1: float  # the mean F1 of the classes that have images or were predicted
    calibration_error: float | None
    classes: pa.Table  # label, n, recall, precision, f1
    confusion: pa.Table  # true_label, label, n: the confusion matrix's cells that are not zero
    mce: float | None = None  # 100 is the reference's
    mfr: float | None = None
    fgsm: float | None = None  # accuracy under attack, at the first strength
    pgd: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelScores:
    """These are several models' scores on the same images. The lists have one entry for each model, in order."""

    eval_set: EvalSet  # without the images that could not be read
    unreadable: int
    failures: list[Failure]
    scores: list[Score]  # empty if no image could be read
    correct: list[NDArray[np.bool_]]

    def compare(self, model: int, baseline: int) -> Comparison:
        """Return the paired comparison of two of the models, given by index."""
        return compare(self.scores[baseline].name, self.correct[baseline], self.scores[model].name, self.correct[model])


def evaluate_models(
    store: Store, names: Sequence[str], split: Split, device: torch.device, precision: str, reporter: Reporter
) -> ModelScores | None:
    """Score models on the images of a split that none of them trained on, reusing predictions that are stored.

    Returns None if no such image can be read, or the first model knows none of their classes.
    """
    candidates = [Candidate.named(store, name) for name in names]
    eval_set = from_split(Images(store), split, [each.record for each in candidates if each.record], reporter)
    if not set(eval_set.truth) & set(candidates[0].classes):
        return None
    precision = pick_precision(precision, device)
    make_predictor = partial(Predictor, device=device, precision=precision, reporter=reporter)
    result = score_models(eval_set, candidates, make_predictor, precision, reporter, reuse=True)
    return result if result.scores else None


def score_models(
    eval_set: EvalSet,
    candidates: Sequence[Candidate],
    make_predictor: Callable[[Classifier], Predictor],
    precision: str,
    reporter: Reporter,
    *,
    reuse: bool,
) -> ModelScores:
    """Score models on the images that all of them could read. With `reuse`, stored predictions will do."""
    results = []
    for candidate in candidates:
        stored = _stored_predictions(eval_set, candidate) if reuse else None
        results.append(stored or _predict(eval_set, candidate, make_predictor, precision, reporter))

    readable = np.logical_and.reduce([np.isfinite(result.confs) for result in results])
    scored = eval_set.take(readable)
    scores = [
        score(candidate, scored.truth, result.labels[readable], result.confs[readable])
        for candidate, result in zip(candidates, results, strict=True)
        if readable.any()
    ]
    return ModelScores(
        eval_set=scored,
        unreadable=int((~readable).sum()),
        failures=sorted({failure for result in results for failure in result.failures}),
        scores=scores,
        correct=[result.labels[readable] == scored.truth for result in results],
    )


def _predict(
    eval_set: EvalSet,
    candidate: Candidate,
    make_predictor: Callable[[Classifier], Predictor],
    precision: str,
    reporter: Reporter,
) -> Predictions:
    """Run a model over the set. Its predictions on a split are stored, for SQL, the report and later comparisons."""
    label_ids, confs = _from_cached_features(eval_set, candidate.record, precision)
    labels = np.array(candidate.classes, object)[label_ids]
    pending = np.isnan(confs)
    failures: list[Failure] = []
    if pending.any():
        task = f"Evaluating {candidate.name}"
        found = run_predictor(make_predictor(candidate.load()), eval_set.take(pending), task, reporter)
        labels[pending] = found.labels
        confs[pending] = found.confs
        failures = found.failures

    readable = np.isfinite(confs)
    if eval_set.store and readable.any():
        table = pa.table([eval_set.ids, labels, confs], schema=predictions.SCHEMA).filter(readable)
        predictions.keep(eval_set.store, candidate.name, candidate.digest, eval_set.name, table)
        if candidate.record:
            model_card.write(eval_set.store, candidate.record)
    return Predictions(labels, confs, failures)


def run_predictor(predictor: Predictor, eval_set: EvalSet, task: str, reporter: Reporter) -> Predictions:
    """Return a model's predictions for a set, which are neither taken from the store nor kept there."""
    count = len(eval_set.ids)
    label_ids = np.zeros(count, np.int64)
    confs = np.full(count, np.nan, np.float32)
    failures: list[Failure] = []
    done = 0
    reporter.advance(task, done, count)
    for batch in predictor.predict(eval_set.files, eval_set.ids, top_k=1):
        rows = np.searchsorted(eval_set.ids, batch.labels.ids)
        label_ids[rows] = batch.labels.top_ids[:, 0]
        confs[rows] = batch.labels.top_probs[:, 0]
        failures += batch.failures
        done += len(rows) + len(batch.failures)
        reporter.advance(task, done, count)
    return Predictions(np.array(predictor.classifier.classes, object)[label_ids], confs, failures)


def threshold_of(eval_set: EvalSet, found: Predictions, min_precision: float, reporter: Reporter) -> Threshold:
    """Return the confidence above which a model's predictions for a held-out set prove `min_precision`."""
    if found.failures:
        reporter.note(f"Of the held-out images, {describe(found.failures)}")
    if eval_set.store and eval_set.store.catalog.all(Grouping):
        reporter.note(
            "Val was held out by groups. The threshold counts each image as independent evidence, so it is less "
            "certain than stated if the groups are few, or the images of a group are much alike."
        )
    readable = np.isfinite(found.confs)
    return find_threshold(found.confs[readable], (found.labels == eval_set.truth)[readable], min_precision)


def _from_cached_features(
    eval_set: EvalSet, record: Model | None, precision: str
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return each image's top class and its probability, which is NaN unless cached features can give it.

    They can for a head on a frozen backbone, if they were computed in the precision that is asked for, or in fp32.
    """
    label_ids = np.zeros(len(eval_set.ids), np.int64)
    confs = np.full(len(eval_set.ids), np.nan, np.float32)
    store = eval_set.store
    if store is None or record is None or not record.features:
        return label_ids, confs
    table = features.find(store, record.features)
    if table is None or table.record.precision not in (precision, "fp32"):
        return label_ids, confs

    probabilities = LinearHead.of_stored(store, record).on(table)
    cached = np.flatnonzero(table.has(eval_set.ids))
    for start in range(0, len(cached), _FEATURE_ROWS):
        rows = cached[start : start + _FEATURE_ROWS]
        probs = probabilities(eval_set.ids[rows])
        label_ids[rows] = probs.argmax(1)
        confs[rows] = probs.max(1)
    return label_ids, confs


def _stored_predictions(eval_set: EvalSet, candidate: Candidate) -> Predictions | None:
    """Return the model's stored predictions, if they cover the whole set and no change of classes has outdated them."""
    if eval_set.store is None or candidate.merged:
        return None
    stored = predictions.read(eval_set.store, candidate.digest, eval_set.name, eval_set.ids)
    if stored is None or not set(stored["label"].unique().to_pylist()) <= set(candidate.classes):
        return None
    return Predictions(stored["label"].to_numpy(), stored["conf"].to_numpy(), [])


def score(
    model: Candidate | Classifier,
    truth: NDArray[np.object_],
    labels: NDArray[np.object_],
    confs: NDArray[np.float32] | None,
) -> Score:
    """Return the figures of a model that predicted `labels`."""
    correct = labels == truth
    names = list(dict.fromkeys([*model.classes, *truth]))
    true_ids = class_index_map(list(truth), names)
    label_ids = class_index_map(list(labels), names)
    actual = np.bincount(true_ids, minlength=len(names))
    predicted = np.bincount(label_ids, minlength=len(names))
    hits = np.bincount(true_ids, correct, len(names))

    def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> pa.Array:
        return pa.array(top / bottom.clip(1), mask=bottom == 0)

    recall = ratio(hits, actual)
    f1 = ratio(2 * hits, actual + predicted)
    pairs = sorted(Counter(zip(true_ids.tolist(), label_ids.tolist(), strict=True)).items())
    confusion = [{"true_label": names[row], "label": names[column], "n": count} for (row, column), count in pairs]
    return Score(
        name=model.name,
        accuracy=float(correct.mean()),
        interval=wilson_interval(int(correct.sum()), len(correct)),
        balanced_accuracy=float(recall.drop_null().to_numpy().mean()),
        macro_f1=float(f1.drop_null().to_numpy().mean()),
        calibration_error=None if confs is None else calibration_error(confs, correct),
        classes=pa.table(
            {"label": names, "n": actual, "recall": recall, "precision": ratio(hits, predicted), "f1": f1}
        ),
        confusion=pa.Table.from_pylist(confusion),
    )
