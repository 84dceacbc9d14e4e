"""The fast paths, and the check that each gives the plain path's answer on a job's own images.

The plain path is Pillow at full size, torch's resize on the host, and the network as it was given, eagerly in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from nslabels.errors import NslabelsError, first_line
from nslabels.progress import Reporter

# The most that a job's fast paths may differ from the plain path, all together, as a mean total variation.
FP32_LIMIT = 0.005
HALF_LIMIT = 0.03


class FastPath(Enum):
    """A shortcut that a job can do without. Each value is its name in messages."""

    FOLDING = "batch-norm folding"
    HALF = "half precision"
    REDUCED = "reduced-size decoding"
    LIBJPEG = "torchcodec's JPEG decoder"
    NVJPEG = "nvJPEG"
    KERNEL = "the resize kernel"
    COMPILED = "compilation"
    OPENVINO = "OpenVINO"
    INT8 = "int8"


Paths = frozenset[FastPath]
PLAIN: Paths = frozenset()
Candidates = dict[FastPath, str | None]  # in the order to try them, each with the reason if it is of no use here
Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Check:
    """What became of one fast path."""

    distance: float | None  # from the plain path, together with the paths that were kept before it
    reason: str | None = None  # why it is off


class FastPaths:
    """One job's fast paths: those that are `in_use`, and for the others why not.

    Paths are tried all together, and one by one only if that fails, or if `thorough` is set.
    """

    def __init__(self, reporter: Reporter) -> None:
        self.in_use = PLAIN
        self.checks: dict[FastPath, Check] = {}
        self.thorough = False
        self._reporter = reporter

    def rule_out(self, path: FastPath, reason: str) -> None:
        """Leave a path off that has nothing to offer this job."""
        self.in_use -= {path}
        self.checks[path] = Check(None, reason)

    def check(self, candidates: Candidates, run: Callable[[Paths], Rows], expected: Rows) -> None:
        """Take up each of `candidates` with which `run` still gives the `expected` rows, and report the others."""
        for path, reason in candidates.items():
            if reason:
                self.rule_out(path, reason)
        untried = [path for path in candidates if path not in self.checks]
        if len(untried) > 1 and not self.thorough:
            together = _trial(self.in_use.union(untried), run, expected)
            if together.reason is None:
                self.in_use = self.in_use.union(untried)
                self.checks |= dict.fromkeys(untried, together)
                return
        for path in untried:
            self.checks[path] = check = _trial(self.in_use | {path}, run, expected)
            if check.reason is None:
                self.in_use |= {path}
            else:
                report_dropped(self._reporter, path, check.reason)


def _trial(paths: Paths, run: Callable[[Paths], Rows], expected: Rows) -> Check:
    try:
        rows = run(paths)
    except NslabelsError:
        raise
    except Exception as error:  # a missing compiler, an unsupported card, a library's own fault
        return Check(None, failure_reason(error))
    return compare(rows, expected, HALF_LIMIT if paths & {FastPath.HALF, FastPath.INT8} else FP32_LIMIT)


def compare(rows: Rows, expected: Rows, limit: float) -> Check:
    """Return how far `rows` are from the plain path's, with a reason if that is too far.

    The measure is the Bray-Curtis dissimilarity. For probabilities that is their total variation, and it also serves
    for features and pixels. Images that the plain path has no finite answer for don't count.
    """
    comparable = np.isfinite(expected).all(1)
    if not comparable.any():
        return Check(None)
    rows = rows[comparable]
    expected = expected[comparable]
    if not np.isfinite(rows).all():
        return Check(None, "it gives NaN or infinity where the plain path does not")
    sizes = np.abs(rows).sum(1) + np.abs(expected).sum(1)
    distance = float(np.mean(np.abs(rows - expected).sum(1) / sizes.clip(1e-30)))
    if distance <= limit:
        return Check(distance)
    return Check(
        distance,
        f"on {len(rows)} of the images, its mean total variation from the plain path is {distance:.3f}, "
        f"and the limit is {limit}",
    )


def failure_reason(error: Exception) -> str:
    return f"it failed with {type(error).__name__}: {first_line(error).rstrip('.')}"


def report_dropped(reporter: Reporter, path: FastPath, reason: str) -> None:
    note_once(reporter, f"Running without {path.value}: {reason}.")


def note_once(reporter: Reporter, text: str) -> None:
    """Give a notice, unless this job has had it. A job may load images and run models many times."""
    outer: object = reporter
    while isinstance(outer, Reporter):
        if text in outer.notes:
            return
        outer = outer.callback
    reporter.note(text)
