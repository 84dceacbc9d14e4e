"""Whether the pool helped: the student against its first teacher and its control, image by image."""

from dataclasses import dataclass
from typing import Literal

from nslabels.comparison import Comparison, compare, overall
from nslabels.store.images import Images
from nslabels.trainer.learner import Workshop
from nslabels.vision import models, scoring
from nslabels.vision.hardware import pick_precision
from nslabels.vision.prediction import Predictor
from nslabels.vision.scoring import Score


@dataclass(frozen=True)
class Verdict:
    word: Literal["better", "worse", "not proven", "not checked"]
    split: str | None
    images: int
    scores: list[Score]
    comparisons: list[Comparison]


def judge(shop: Workshop, teacher: str, student: str, control: str | None, precision: str) -> Verdict:
    """On test if there is one, which nothing before has read; else on val."""
    store, reporter = shop.store, shop.reporter
    classifiers = [models.load(store, name) for name in (teacher, student, control) if name]
    records = [record for classifier in classifiers if (record := models.record_of(store, classifier))]
    for split in ("test", "val"):
        exam = scoring.split_exam(Images(store), split, records)
        if not set(exam.truth) & set(classifiers[1].classes):
            continue
        half = pick_precision(precision, shop.device)
        marks = [
            scoring.recalled(exam, each) or scoring.mark(exam, Predictor(each, shop.device, half, reporter), reporter)
            for each in classifiers
        ]
        if not (usable := scoring.answered_by_all(marks)).any():
            continue
        if left_out := exam.trained_on + int((~usable).sum()):
            reporter.note(f"{left_out:,} {split} images are left out: a model trained on them, or they can't be read.")
        if split == "val":
            reporter.note("The verdict is on val, which also steered the run. Add test images for an untouched one.")
        named = [(each, mark.right[usable], mark.confs[usable]) for each, mark in zip(classifiers, marks, strict=True)]
        pairs = [compare(each.name, right, student, named[1][1]) for each, right, _ in (named[0], *named[2:])]
        scores = [scoring.score(each, exam.truth[usable], right, confs) for each, right, confs in named]
        return Verdict(overall(pairs), split, int(usable.sum()), scores, pairs)
    return Verdict("not checked", None, 0, [], [])
