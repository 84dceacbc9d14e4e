"""How often the promise of --min-precision is broken, on simulated models whose true precision is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.common import print_table
from nslabels.thresholds import most_accepted

_POPULATION = 20_000
# The confidences of all the images that a model will ever see, from the highest down. Their mean is 0.9.
_CONFS = 1 - 0.6 * np.linspace(0, 1, _POPULATION) ** 5

# Each gives the chance that a label is right, from its confidence and the precision that is asked for.
MODELS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "calibrated": lambda confs, _: confs,
    "overconfident": lambda confs, _: 0.995 * confs**3,
    "just short at every confidence": lambda confs, precision: np.full(len(confs), precision - 1e-4),
    "wrong where it is surest": lambda confs, precision: np.where(confs > 0.9999, 3 * precision - 2, confs),
}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The first three are shares of the trials, and the last two are shares of all images."""

    found: float
    broken: float
    broken_without_bound: float  # by the lowest threshold at which the held-out images have the precision
    accepted: float  # the mean, where a threshold was found
    possible: float  # what the best true threshold accepts


def simulate(model: str, images: int, precision: float, trials: int) -> Outcome:
    """Draw held-out sets, find a threshold on each, and look up its true precision."""
    generator = np.random.default_rng(0)
    chances = MODELS[model](_CONFS, precision)
    keeps_promise = np.cumsum(chances) / np.arange(1, _POPULATION + 1) >= precision
    bounded = []
    unbounded = []
    for _ in range(trials):
        drawn = np.sort(generator.integers(_POPULATION, size=images))
        correct = generator.random(images) < chances[drawn]
        if accepted := most_accepted(_CONFS[drawn], correct, precision):
            bounded.append(drawn[accepted - 1])
        unbounded += drawn[np.cumsum(correct) >= precision * np.arange(1, images + 1)][-1:].tolist()
    return Outcome(
        found=len(bounded) / trials,
        broken=int((~keeps_promise[bounded]).sum()) / trials,
        broken_without_bound=int((~keeps_promise[unbounded]).sum()) / trials,
        accepted=sum(bounded) / max(1, len(bounded)) / _POPULATION,
        possible=int(np.flatnonzero(keeps_promise).max(initial=0)) / _POPULATION,
    )


def main(trials: int) -> None:
    print(f"\n--min-precision 0.98, in {trials:,} trials each")
    rows = []
    for model in MODELS:
        for images in 200, 2000:
            found = simulate(model, images, 0.98, trials)
            shares = found.found, found.broken, found.broken_without_bound, found.accepted, found.possible
            rows.append([model, f"{images:,}", *(f"{share:.1%}" for share in shares)])
    header = ["Model", "Held-out images", "Threshold found", "Promise broken", "Broken without the bound"]
    print_table([*header, "Accepted", "Most that could be"], rows)
