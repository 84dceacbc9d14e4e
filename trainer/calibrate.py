"""Calibrating a trained model before it is saved, so that its confidence is about its chance of being right."""

from typing import Any

import numpy as np
import torch

from nslabels.heads.calibration import scale_to_labels, scale_to_teacher
from nslabels.store import lineage, tables
from nslabels.store.labels import class_index_map, open_labels, probabilities
from nslabels.store.reader import ImageReader
from nslabels.store.records import Iteration
from nslabels.store.tables import Ids
from nslabels.trainer.job import Context, TrainJob
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor

_MIN_IMAGES = 200
_MAX_IMAGES = 500
_MIN_VAL = 20
_AMPLE_VAL = 100  # with fewer, a calibrated teacher's labels for many images say more


def calibrate(ctx: Context, job: TrainJob, classifier: Classifier) -> str | None:
    """Fold a temperature into the head. Return what it was fitted to: `val`, `teacher`, or None if there is neither."""
    heads: Any = classifier.network.get_classifier()  # type: ignore[operator]
    val = job.images.with_labels("val")
    labels = class_index_map(val["true_label"].to_pylist(), classifier.classes)
    ids = val["id"].to_numpy()[labels >= 0]
    labels = labels[labels >= 0]
    teacher = _reference(ctx, job, classifier.classes)
    if len(ids) >= (_AMPLE_VAL if teacher else _MIN_VAL):
        rows, logits = _predict(ctx, job, classifier, ids)
        scale = (
            scale_to_labels(logits, np.eye(len(classifier.classes), dtype=np.float32)[labels[rows]]) if len(rows) else 1
        )
        basis = "val"
    elif teacher:
        stored = tables.ById(open_labels(ctx.store, teacher))
        ids = job.images.ids("selectable")
        ids = ids[stored.positions(ids) >= 0]
        rows, logits = _predict(ctx, job, classifier, ids)
        if not len(rows):
            return None
        top = stored.take(ids[rows], ["top_ids", "top_probs"])
        expected = probabilities(
            tables.matrix(top["top_ids"]), tables.matrix(top["top_probs"]), len(classifier.classes)
        )
        expected = expected[:, class_index_map(classifier.classes, ctx.store.classes(teacher.classes))]
        scale = scale_to_teacher(logits, expected, taught=job.source is not None)
        basis = "teacher"
    else:
        return None
    with torch.no_grad():
        for head in heads if isinstance(heads, tuple) else [heads]:
            for parameter in head.parameters():
                parameter *= scale
    return basis


def _reference(ctx: Context, job: TrainJob, classes: list[str]) -> Iteration | None:
    """Return the labels to calibrate against: a student's teacher's, or else those of the newest head on features."""
    store = ctx.store
    if job.source:
        source = lineage.behind_snapshots(store, job.source)
        return source if source.complete else None
    for iteration in reversed(store.complete_iterations()):
        teacher = lineage.stored_model(store, iteration.teacher_digest)
        if teacher and teacher.is_head and sorted(store.classes(iteration.classes)) == sorted(classes):
            return iteration
    return None


def _predict(ctx: Context, job: TrainJob, classifier: Classifier, ids: Ids) -> tuple[Ids, np.ndarray]:
    """Return the readable rows of an even sample of `ids`, and their log-probabilities."""
    # A short training of a large network would otherwise cost less than its calibration.
    most = np.clip(job.config.steps * job.config.batch_size // 4, _MIN_IMAGES, _MAX_IMAGES)
    sample = ids[:: len(ids) // most + 1]
    count = len(classifier.classes)
    predictor = Predictor(classifier, ctx.device, ctx.precision, ctx.reporter, compile=False, caches=ctx.caches)
    batches = [each.labels for each in predictor.predict(ImageReader(job.images), sample, count)] if len(sample) else []
    found = np.concatenate([ids[:0], *(each.ids for each in batches)])
    dense = [probabilities(each.top_ids, each.top_probs, count) for each in batches]
    return np.searchsorted(ids, found), np.log(np.vstack([np.empty((0, count), np.float32), *dense]).clip(1e-37))
