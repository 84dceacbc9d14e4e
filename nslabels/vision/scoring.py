"""Scoring classifiers on labelled images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.selection.leaks import held_out_trained_on
from nslabels.stats import Comparison, calibration_error, compare, wilson_interval
from nslabels.store import Store, predictions
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.labels import class_index_map
from nslabels.store.reader import ImageReader, Reader
from nslabels.store.records import Model
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.device import pick_precision
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor


@dataclass(frozen=True, kw_only=True)
class EvalSet:
    """An evaluation set is images with true labels: a split of `store`, or else files outside any store."""

    name: str
    store: Store | None
    files: Reader
    ids: Ids  # sorted
    truth: NDArray[np.object_]
    trained_on: int  # how many were left out, because a model or one of its ancestors trained on them

    def take(self, rows: NDArray[np.bool_] | Ids) -> "EvalSet":
        """Return the set with only these rows."""
        return replace(self, ids=self.ids[rows], truth=self.truth[rows])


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
    calibration_error: float | None
    classes: pa.Table  # label, n, recall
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

    @property
    def exam(self) -> EvalSet:
        return self.eval_set


def evaluate_models(
    store: Store, names: Sequence[str], split: Split, device: torch.device, precision: str, reporter: Reporter
) -> ModelScores | None:
    """Score models on the images of a split that none of them trained on, reusing predictions that are stored.

    Returns None if no such image can be read, or the first model knows none of their classes.
    """
    classifiers = [models.load(store, name) for name in names]
    eval_set = from_split(Images(store), split, models.records_of(store, classifiers), reporter)
    if not set(eval_set.truth) & set(classifiers[0].classes):
        return None
    make_predictor = partial(Predictor, device=device, precision=pick_precision(precision, device), reporter=reporter)
    result = score_models(eval_set, classifiers, make_predictor, reporter, reuse=True)
    return result if result.scores else None


sit = evaluate_models


def from_split(images: Images, split: Split, records: Sequence[Model], reporter: Reporter) -> EvalSet:
    """Return a split's images that these models never trained on."""
    rows = images.with_labels(split)
    seen = np.zeros(len(rows), bool)
    if records and len(rows):
        seen = held_out_trained_on(images, list(records), rows["id"].to_numpy(), reporter)
    return EvalSet(
        name=split,
        store=images.store,
        files=ImageReader(images),
        ids=rows["id"].to_numpy()[~seen],
        truth=np.array(rows["true_label"].to_pylist(), object)[~seen],
        trained_on=int(seen.sum()),
    )


def score_models(
    eval_set: EvalSet,
    classifiers: Sequence[Classifier],
    make_predictor: Callable[[Classifier], Predictor],
    reporter: Reporter,
    *,
    reuse: bool,
) -> ModelScores:
    """Score classifiers on the images that all of them could read. With `reuse`, stored predictions will do."""
    results = []
    for classifier in classifiers:
        stored = _stored_predictions(eval_set, classifier) if reuse else None
        results.append(stored or _predict(eval_set, make_predictor(classifier), reporter))

    readable = np.isfinite([result.confs for result in results]).all(0)
    scored = eval_set.take(readable)
    scores = [
        score(classifier, scored.truth, result.labels[readable], result.confs[readable])
        for classifier, result in zip(classifiers, results, strict=True)
        if readable.any()
    ]
    return ModelScores(
        eval_set=scored,
        unreadable=int((~readable).sum()),
        failures=sorted({failure for result in results for failure in result.failures}),
        scores=scores,
        correct=[result.labels[readable] == scored.truth for result in results],
    )


def _predict(eval_set: EvalSet, predictor: Predictor, reporter: Reporter) -> Predictions:
    """Run a model over the set. Its predictions on a split are stored, for the report and for later comparisons."""
    classifier = predictor.classifier
    count = len(eval_set.ids)
    label_ids = np.zeros(count, np.int64)
    confs = np.full(count, np.nan, np.float32)
    failures: list[Failure] = []
    task = f"Evaluating {classifier.name}"
    done = 0
    reporter.advance(task, done, count)
    for batch in predictor.predict(eval_set.files, eval_set.ids, top_k=1):
        rows = np.searchsorted(eval_set.ids, batch.labels.ids)
        label_ids[rows] = batch.labels.top_ids[:, 0]
        confs[rows] = batch.labels.top_probs[:, 0]
        failures += batch.failures
        done += len(rows) + len(batch.failures)
        reporter.advance(task, done, count)

    labels = np.array(classifier.classes, object)[label_ids]
    readable = np.isfinite(confs)
    if eval_set.store and readable.any():
        table = pa.table([eval_set.ids, labels, confs], schema=predictions.SCHEMA).filter(readable)
        predictions.keep(eval_set.store, classifier.digest, eval_set.name, table)
    return Predictions(labels, confs, failures)


def _stored_predictions(eval_set: EvalSet, classifier: Classifier) -> Predictions | None:
    """Return the model's stored predictions, if they cover the whole set."""
    if eval_set.store is None:
        return None
    stored = predictions.read(eval_set.store, classifier.digest, eval_set.name, eval_set.ids)
    if stored is None or stored["label"].null_count:
        return None
    return Predictions(stored["label"].to_numpy(), stored["conf"].to_numpy(), [])


def score(
    classifier: Classifier, truth: NDArray[np.object_], labels: NDArray[np.object_], confs: NDArray[np.float32] | None
) -> Score:
    """Return the figures of a model that predicted `labels`."""
    correct = labels == truth
    names = list(dict.fromkeys([*classifier.classes, *truth]))
    true_ids = class_index_map(list(truth), names)
    counts = np.bincount(true_ids, minlength=len(names))
    hits = np.bincount(true_ids, correct, len(names))
    return Score(
        name=classifier.name,
        accuracy=float(correct.mean()),
        interval=wilson_interval(int(correct.sum()), len(correct)),
        calibration_error=None if confs is None else calibration_error(confs, correct),
        classes=pa.table({"label": names, "n": counts, "recall": pa.array(hits / counts.clip(1), mask=counts == 0)}),
    )
