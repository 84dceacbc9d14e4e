"""Temperature scaling (Guo et al. 2017): one factor on the logits, which changes confidences and no prediction."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from nslabels.heads.graph import Matrix

_LOG_BOUNDS = (-7.0, 4.0)
_MAX_ACCURACY = 0.99  # to claim without labels: above it, confidences round to 1 and can no longer be ranked


def scale_to_labels(logits: Matrix, targets: Matrix) -> float:
    """Return the factor that fits held-out labels best, given as one-hot or soft `targets`.

    As in Platt scaling, the targets are smoothed by one image's worth, since a few right answers prove no certainty.
    """
    smoothing = 1 / (len(targets) + 2)
    smoothed = (1 - smoothing) * targets + smoothing * (1 - targets) / (targets.shape[1] - 1)

    def loss(log_scale: float) -> float:
        return float(-(smoothed * log_softmax(np.float32(math.exp(log_scale)) * logits, 1)).sum(dtype=np.float64))

    return math.exp(minimize_scalar(loss, bounds=_LOG_BOUNDS, options={"xatol": 0.01}).x)


def scale_to_teacher(logits: Matrix, teacher: Matrix, *, taught: bool = True) -> float:
    """Return the factor for a model with no held-out labels, from a calibrated teacher's probabilities for the images.

    The mean confidence is set to the model's likely accuracy. The teacher expects of itself its own mean confidence,
    and of the model less, wherever they differ. A model that it has `taught` often differs by being right, so for that
    one the mean of the two is taken.
    """
    accuracy = float(teacher[np.arange(len(teacher)), logits.argmax(1)].mean())
    if taught:
        accuracy = (accuracy + float(teacher.max(1).mean())) / 2
    accuracy = min(accuracy, _MAX_ACCURACY)

    low, high = _LOG_BOUNDS
    for _ in range(14):  # by bisection, since the mean confidence rises with the factor
        middle = (low + high) / 2
        if softmax(np.float32(math.exp(middle)) * logits, 1).max(1).mean() < accuracy:
            low = middle
        else:
            high = middle
    return math.exp((low + high) / 2)
