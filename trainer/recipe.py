"""Every setting of a training run."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from nslabels.errors import require
from nslabels.trainer.noise import MAX_MAGNITUDE, Noise

_RANGES = {
    "steps": (1, math.inf),
    "batch_size": (2, math.inf),
    "img_size": (8, 4096),
    "lr": (1e-12, math.inf),
    "weight_decay": (0, math.inf),
    "ratio": (1e-3, 1e6),
    "temperature": (1e-3, 1e3),
    "seed": (0, 2**63 - 1),
    "ops": (0, 16),
    "magnitude": (0, MAX_MAGNITUDE),
    "min_crop": (0.01, 1),
    **dict.fromkeys(["shift", "hflip", "vflip", "cutout", "smoothing", "ema_decay"], (0, 1)),
    **dict.fromkeys(["drop", "drop_path", "freeze"], (0, 0.99)),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    img_size: int
    steps: int
    batch_size: int
    ratio: float  # pseudo-labelled images for each labelled one in a batch
    lr: float
    weight_decay: float
    ema_decay: float
    hard: bool
    temperature: float
    smoothing: float
    drop: float
    drop_path: float
    freeze: float
    pseudo_only: bool
    noise: Noise
    seed: int
    precision: str
    compile: bool

    @property
    def labeled_in_batch(self) -> int:
        """In a batch that has both kinds."""
        return min(max(1, round(self.batch_size / (1 + self.ratio))), self.batch_size - 1)

    def as_options(self) -> dict[str, Any]:
        """The settings, named as `train` takes them."""
        options = asdict(self)
        noise: dict[str, Any] = options.pop("noise")
        return options | noise


def check_ranges(asked: dict[str, Any]) -> None:
    for name, (low, high) in _RANGES.items():
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        value = asked.get(name, low)
        require(low <= value <= high and value < math.inf, f"--{name.replace('_', '-')} must be {bounds}, not {value}.")
