"""Whether the pool helped: the student against its first teacher and its control, image by image."""

from dataclasses import dataclass
from typing import Literal

from nslabels.options.images import Split
from nslabels.stats import Comparison, overall
from nslabels.trainer.learner import Workshop
from nslabels.vision import scoring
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
    reporter, names = shop.reporter, [student, teacher, *filter(None, [control])]
    splits: list[Split] = ["test", "val"]
    for split in splits:
        if not (sitting := scoring.sit(shop.store, names, split, shop.device, precision, reporter)):
            continue
        if left_out := sitting.exam.trained_on + sitting.unreadable:
            reporter.note(f"{left_out:,} {split} images are left out: a model trained on them, or they can't be read.")
        if split == "val":
            reporter.note("The verdict is on val, which also steered the run. Add test images for an untouched one.")
        pairs = [sitting.compare(0, rival) for rival in range(1, len(names))]
        ours, first, *others = sitting.scores
        return Verdict(overall(pairs), split, len(sitting.exam.ids), [first, ours, *others], pairs)
    return Verdict("not checked", None, 0, [], [])
