"""`eval`: accuracy on held-out images, and paired comparisons between models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.comparison import Comparison, compare, proportion
from nslabels.errors import listing, require
from nslabels.inline import Inline
from nslabels.progress import Callback, Reporter
from nslabels.store import Location, Store, answers, failures, lineage
from nslabels.store.failures import Failure
from nslabels.store.images import SCORABLE, Images
from nslabels.store.labels import translation
from nslabels.store.records import Model
from nslabels.store.tables import Ids
from nslabels.vision import models as zoo
from nslabels.vision.hardware import Precision, pick_device, pick_precision
from nslabels.vision.prediction import Predictor


@dataclass(frozen=True, kw_only=True)
class Score:
    name: str
    accuracy: float  # as a fraction, like all figures here
    interval: tuple[float, float]  # 95%
    classes: pa.Table  # label, n, recall


@dataclass(frozen=True, kw_only=True)
class Evaluation(Inline):
    split: str
    images: int
    trained_on: int  # left out, because one of the models or an ancestor trained on them
    failed: int
    models: list[Score]
    comparisons: list[Comparison]  # each model after the first, against the first
    notes: list[str]


class HeldOut(NamedTuple):
    ids: Ids
    truth: NDArray[np.object_]
    trained_on: int  # how many more the split has


def eval(
    *models: str,
    split: Literal["val", "test"] = "val",
    precision: Precision = "auto",
    device: str | None = None,
    batch_size: int | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Evaluation:
    """Measure accuracy on held-out images. With several models, compare each with the first on the same images.

    Args:
        models: Names, as for `infer`'s teacher. Default: the newest promoted model.
        split: Which held-out images to use.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        batch_size: Images in one forward pass. Default: by the device and the image size.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(split in ("val", "test"), f"--split must be val or test, not {split}.")
    opened, reporter, chosen = Store.open(store), Reporter(progress), pick_device(device)
    resolved, images = pick_precision(precision, chosen), Images(opened)
    classifiers = [zoo.load(opened, name) for name in models or [None]]
    records = [record for classifier in classifiers if (record := zoo.record_of(opened, classifier))]
    ids, truth, seen = rows = held_out(images, split, records)
    require(
        len(ids),
        f"The models trained on all {seen:,} {split} images. Add others with `nslabels add FOLDER --as {split}`."
        if seen
        else f"The store has no {split} images. Add some with `nslabels add FOLDER --as {split}`.",
    )
    for classifier in classifiers:
        _check_classes(classifier, truth, split, reporter)
    if seen:
        reporter.note(f"{seen:,} {split} images are left out, because a model or one of its ancestors trained on them.")

    correct, failed = [], set[Failure]()
    for classifier in classifiers:
        predictor = Predictor(classifier, chosen, resolved, reporter, batch_size=batch_size)
        right, problems = check(classifier, predictor, images, split, rows, reporter)
        correct.append(right)
        failed.update(problems)
    usable = ~np.isin(ids, np.array([failure.id for failure in failed]))
    if not usable.any():
        raise failures.lost(failed)
    if failed:
        failures.update(opened, failed)
        reporter.note(failures.describe(failed))

    correct, truth = [right[usable] for right in correct], truth[usable]
    named = list(zip(classifiers, correct, strict=True))
    return Evaluation(
        split=split,
        images=len(truth),
        trained_on=seen,
        failed=len(failed),
        models=[_score(classifier, right, truth) for classifier, right in named],
        comparisons=[compare(classifiers[0].name, correct[0], other.name, right) for other, right in named[1:]],
        notes=reporter.notes,
    )


def held_out(images: Images, split: str, models: Sequence[Model]) -> HeldOut:
    """A split's images that `models` never learnt from."""
    rows = images.read(["true_label"], f"split = '{split}' AND {SCORABLE}")
    ids = rows["id"].to_numpy()
    seen = lineage.trained_on(images, list(models), ids) if models and len(ids) else np.zeros(len(ids), bool)
    return HeldOut(ids[~seen], np.array(rows["true_label"].to_pylist(), object)[~seen], int(seen.sum()))


def check(
    classifier: zoo.Classifier, predictor: Predictor, images: Images, split: str, rows: HeldOut, reporter: Reporter
) -> tuple[NDArray[np.bool_], list[Failure]]:
    """Which of `rows` the classifier gets right, and which could not be read. Its answers are kept for the report."""
    label_ids, confs = np.full(len(rows.ids), -1), np.zeros(len(rows.ids), np.float32)
    failed, done, task = list[Failure](), 0, f"Evaluating {classifier.name}"
    reporter.advance(task, 0, len(rows.ids))
    for prediction in predictor.predict(images, rows.ids, top_k=1):
        places = np.searchsorted(rows.ids, prediction.labels.ids)
        label_ids[places], confs[places] = prediction.labels.top_ids[:, 0], prediction.labels.top_probs[:, 0]
        failed += prediction.failures
        done += len(places) + len(prediction.failures)
        reporter.advance(task, done, len(rows.ids))
    answered, said = label_ids >= 0, np.array(classifier.classes, object)[label_ids]
    if answered.any():
        table = pa.table([rows.ids, said, confs], schema=answers.SCHEMA).filter(answered)
        answers.keep(images.store, classifier.digest(), split, table)
    return answered & (said == rows.truth), failed


def _check_classes(classifier: zoo.Classifier, truth: NDArray[np.object_], split: str, reporter: Reporter) -> None:
    unknown = sorted(set(truth) - set(classifier.classes))
    require(
        len(unknown) < len(set(truth)),
        f"{classifier.name} knows none of the {split} classes. Classes are matched by name.\n"
        f"  {classifier.name}: {listing(classifier.classes)}\n  {split}: {listing(unknown)}",
    )
    if unknown:
        reporter.note(
            f"{classifier.name} lacks these {split} classes, whose images count as wrong: {listing(unknown)}."
        )


def _score(classifier: zoo.Classifier, right: NDArray[np.bool_], truth: NDArray[np.object_]) -> Score:
    names = list(dict.fromkeys([*classifier.classes, *truth]))
    index = translation(list(truth), names)
    counts, hits = np.bincount(index, minlength=len(names)), np.bincount(index, right, len(names))
    return Score(
        name=classifier.name,
        accuracy=float(right.mean()),
        interval=proportion(int(right.sum()), len(right)),
        classes=pa.table({"label": names, "n": counts, "recall": pa.array(hits / counts.clip(1), mask=counts == 0)}),
    )
