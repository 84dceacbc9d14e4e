"""Putting labelled images to a classifier, and marking its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    """Images with true labels: a split of `store`, or else a folder."""

    name: str
    store: Store | None
    files: Reader
    ids: Ids  # sorted
    truth: NDArray[np.object_]
    trained_on: int  # how many more it has, which a model or one of its ancestors learnt from


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """One for each image of an exam."""

    right: NDArray[np.bool_]
    confs: NDArray[np.float32]  # NaN for an image that could not be read
    failures: list[Failure]


@dataclass(frozen=True, kw_only=True)
class Score:
    """Accuracies are fractions. The last four are None unless asked for."""

    name: str
    accuracy: float
    interval: tuple[float, float]  # 95%
    calibration_error: float | None
    classes: pa.Table  # label, n, recall
    mce: float | None = None  # 100 is the reference's
    mfr: float | None = None
    fgsm: float | None = None  # accuracy under attack, at the first strength
    pgd: float | None = None


class Sitting:
    """Several models' marks, on the images of an exam that all of them could read."""

    def __init__(self, exam: EvalSet, classifiers: list[Classifier], marks: list[Predictions]) -> None:
        usable = answered_by_all(marks)
        self.exam = replace(exam, ids=exam.ids[usable], truth=exam.truth[usable])
        self.unreadable = int((~usable).sum())
        self._right = [each.right[usable] for each in marks]
        self.scores = [
            score(classifier, self.exam.truth, each.right[usable], each.confs[usable])
            for classifier, each in zip(classifiers, marks, strict=True)
        ]

    def compare(self, model: int, baseline: int) -> Comparison:
        """Two of them, by their places."""
        return compare(self.scores[baseline].name, self._right[baseline], self.scores[model].name, self._right[model])


def split_exam(images: Images, split: Split, records: Sequence[Model], reporter: Reporter) -> EvalSet:
    """A split's images that these models never learnt from."""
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


def sit(
    store: Store, names: list[str], split: Split, device: torch.device, precision: str, reporter: Reporter
) -> Sitting | None:
    """Put a split to these models, unless their answers are kept. None if the first can't be scored on it."""
    classifiers = [models.load(store, name) for name in names]
    exam = split_exam(Images(store), split, models.records_of(store, classifiers), reporter)
    if not set(exam.truth) & set(classifiers[0].classes):
        return None
    half = pick_precision(precision, device)
    marks = [
        _recalled(exam, each) or mark(exam, Predictor(each, device, half, reporter), reporter) for each in classifiers
    ]
    return Sitting(exam, classifiers, marks) if answered_by_all(marks).any() else None


def mark(exam: EvalSet, predictor: Predictor, reporter: Reporter) -> Predictions:
    """Answers about a split are kept, for the report and for later comparisons."""
    classifier, count = predictor.classifier, len(exam.ids)
    label_ids, confs = np.full(count, -1), np.full(count, np.nan, np.float32)
    failed, done, task = list[Failure](), 0, f"Evaluating {classifier.name}"
    reporter.advance(task, 0, count)
    for prediction in predictor.predict(exam.files, exam.ids, top_k=1):
        places = np.searchsorted(exam.ids, prediction.labels.ids)
        label_ids[places], confs[places] = prediction.labels.top_ids[:, 0], prediction.labels.top_probs[:, 0]
        failed += prediction.failures
        done += len(places) + len(prediction.failures)
        reporter.advance(task, done, count)
    answered, said = label_ids >= 0, np.array(classifier.classes, object)[label_ids]
    if exam.store and answered.any():
        table = pa.table([exam.ids, said, confs], schema=predictions.SCHEMA).filter(answered)
        predictions.keep(exam.store, classifier.digest, exam.name, table)
    return Predictions(right=answered & (said == exam.truth), confs=confs, failures=failed)


def _recalled(exam: EvalSet, classifier: Classifier) -> Predictions | None:
    """Marks from the answers that are kept, if they cover the exam."""
    kept = predictions.read(exam.store, classifier.digest, exam.name, exam.ids) if exam.store else None
    if kept is None or kept["label"].null_count:
        return None
    return Predictions(right=kept["label"].to_numpy() == exam.truth, confs=kept["conf"].to_numpy(), failures=[])


def answered_by_all(marks: list[Predictions]) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite([each.confs for each in marks]).all(0))


def score(
    classifier: Classifier, truth: NDArray[np.object_], right: NDArray[np.bool_], confs: NDArray[np.float32] | None
) -> Score:
    names = list(dict.fromkeys([*classifier.classes, *truth]))
    index = class_index_map(list(truth), names)
    counts, hits = np.bincount(index, minlength=len(names)), np.bincount(index, right, len(names))
    return Score(
        name=classifier.name,
        accuracy=float(right.mean()),
        interval=wilson_interval(int(right.sum()), len(right)),
        calibration_error=None if confs is None else calibration_error(confs, right),
        classes=pa.table({"label": names, "n": counts, "recall": pa.array(hits / counts.clip(1), mask=counts == 0)}),
    )
