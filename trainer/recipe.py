"""Every setting of a training run, and the defaults that the data and the device suggest."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch

from nslabels.errors import require
from nslabels.store.images import Images
from nslabels.store.tables import Ids
from nslabels.trainer.noise import MAX_MAGNITUDE, Noise

_TINY, _SMALL = 48, 96  # px: below these, an image is too small for ImageNet weights, and for zooming into
_NO_NOISE = {"min_crop": 1.0, "shift": 0.0, "hflip": 0.0, "vflip": 0.0, "ops": 0, "cutout": 0.0}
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
    **dict.fromkeys(["drop", "drop_path"], (0, 0.99)),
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


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What the defaults go by."""

    labeled: int
    pseudo_labeled: int  # distinct images
    side: int  # the typical image's shorter side
    aspect: float  # width over height, as far from square as nearly all the images go

    @classmethod
    def of(cls, images: Images, labeled: Ids, pseudo_labeled: Ids) -> "Survey":
        sample = np.concatenate([ids[:: max(1, len(ids) // 1000)] for ids in (labeled, pseudo_labeled)])
        width, height = (column.to_numpy() for column in images.by_id.take(sample, ["width", "height"]).columns)
        narrow, wide = np.quantile(width / height, [0.1, 0.9])
        return cls(
            labeled=len(labeled),
            pseudo_labeled=len(pseudo_labeled),
            side=int(np.median(np.minimum(width, height))),
            aspect=float(np.clip(np.clip(1, narrow, wide), 0.5, 2)),
        )

    @property
    def small(self) -> bool:
        return self.side < _SMALL

    def first_model(self, device: torch.device) -> str:
        gpu = device.type == "cuda"
        if self.side < _TINY:
            return "nsnet64" if gpu else "nsnet32" if self.labeled >= 1000 else "nsnet16"
        return "resnet50.a1_in1k" if gpu else "resnet18.a1_in1k"

    def img_size(self, native: int, device: torch.device) -> int:
        """For a network that was designed for `native` pixels."""
        if native < _TINY:
            return int(np.clip(self.side, 16, 64))
        wanted = 2 * self.side if device.type == "cuda" else min(self.side, 128 if device.type == "cpu" else 224)
        return min(native, max(64, 32 * round(wanted / 32)))


def check_ranges(asked: dict[str, Any]) -> None:
    for name, (low, high) in _RANGES.items():
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        value = asked.get(name, low)
        require(
            low <= value <= high and value < math.inf,
            f"--{name.replace('_', '-')} must be {bounds}, not {value}.",
        )


def plan(asked: dict[str, Any], survey: Survey, device: torch.device, *, pretrained: bool, aug: bool) -> Recipe:
    """Fill in what was not `asked` for. That must include the image size, precision and drop rates."""
    gpu, small = device.type == "cuda", survey.small
    distinct = survey.labeled + survey.pseudo_labeled

    roomy = (1024 if asked["img_size"] <= 64 else 128) if gpu else 64
    batch = asked.get("batch_size", int(np.clip(2 ** round(math.log2(4 * math.sqrt(distinct))), 32, roomy)))
    # Small sets need many passes and large ones few. Scratch needs more, and a GPU can afford more still.
    effort = (4 if gpu else 1) if pretrained else (60 if gpu else 4)
    samples = max(600 * effort * math.sqrt(distinct), (3 if pretrained else 10) * distinct)
    steps = asked.get("steps", 10 * math.ceil(samples / batch / 10))

    noise = {
        "min_crop": 1.0 if small else 0.35,
        "shift": 0.125 if small else 0.0,
        "hflip": 0.5,
        "vflip": 0.0,
        "ops": 2,
        "magnitude": 10.0,
        "color": True,
        "cutout": 0.5 if small else 0.0,
    } | ({} if aug else _NO_NOISE)
    defaults = {
        "ratio": 3.0 if survey.pseudo_labeled < 100 * survey.labeled else 7.0,
        "lr": (1e-3 if pretrained else 4e-3) * asked.get("lr_scale", 1),
        "weight_decay": 0.05,
        "ema_decay": max(0.0, 1 - 20 / steps),
        "noise": Noise(**{name: asked.get(name, value) for name, value in noise.items()}),
        "batch_size": batch,
        "steps": steps,
        "compile": False,
    }
    settings = defaults | asked
    return Recipe(**{field.name: settings[field.name] for field in fields(Recipe)})
