"""How likely each given label is to be wrong, from what the other labels and the pool say of its image."""

import numpy as np

from nslabels.active.sample import Sample
from nslabels.heads.ensemble import Labels
from nslabels.heads.graph import Matrix


def find_mistakes(raw: list[Matrix], labels: Labels, classes: int) -> tuple[Matrix, Labels]:
    """Return each label's score from 0 to 1, and the likeliest other class. The first rows have `labels`."""
    rows = np.arange(len(labels))
    probabilities = Sample(raw, classes).classify(rows, labels, classes)[rows]
    own = probabilities[rows, labels]
    probabilities[rows, labels] = -1
    best = probabilities.max(1)
    return np.nan_to_num(best / (best + own) * (1 - own)), probabilities.argmax(1)
