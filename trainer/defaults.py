"""The settings that the data, the device and the teacher suggest."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from nslabels.errors import require
from nslabels.store import Store, lineage
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Iteration
from nslabels.store.tables import Ids
from nslabels.threads import cores
from nslabels.trainer.noise import Noise
from nslabels.trainer.recipe import Recipe
from nslabels.vision import models
from nslabels.vision.backend import count_flops, worth_compiling
from nslabels.vision.preprocessing import Preprocessing

_TINY, _SMALL = 48, 96  # px: below the first our own network fits, and below the second crops don't zoom in
SAMPLES = 600  # times the square root of the number of distinct images
_FLOPS_PER_CORE = 2e13  # of forward passes: about 20 minutes of training
_NO_NOISE = {"min_crop": 1.0, "shift": 0.0, "hflip": 0.0, "vflip": 0.0, "ops": 0, "cutout": 0.0}
# These say what a class is invariant to, so a student takes them from its teacher.
_INHERITED = ("hflip", "vflip", "color")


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
        rows = images.by_id.take(sample, ["width", "height"])
        unread = ImageReader(images).read(sample[rows["width"].is_null().to_numpy()][:: 10 if len(sample) > 500 else 1])
        sizes = [(row["width"], row["height"]) for row in rows.drop_null().to_pylist()]
        sizes += [(file.width, file.height) for file in unread if isinstance(file, File)]
        width, height = np.array(sizes or [(64, 64)]).T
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
        """ImageNet weights win on few labels even at 32 px, though they need the images scaled up."""
        gpu, many = device.type == "cuda", self.labeled >= 2000
        if self.side < 32 or (self.side < _TINY and many):
            return "nsnet64" if gpu else "nsnet32" if many else "nsnet16"
        return "resnet50.a1_in1k" if gpu else "resnet18.a1_in1k"

    def img_size(self, native: int, device: torch.device) -> int:
        """For a network that was designed for `native` pixels."""
        if native < _TINY:
            return int(np.clip(self.side, 16, 64))
        wanted = 2 * self.side if device.type == "cuda" else min(self.side, 128 if device.type == "cpu" else 224)
        return min(native, max(64, 32 * round(wanted / 32)))


def inherited(
    store: Store, origin: models.ModelSpec, source: Iteration | None, survey: Survey, device: torch.device, aug: bool
) -> dict[str, Any]:
    """The defaults that come from the teacher, or else from the model that training starts from."""
    config = origin.config
    native = config["input_size"][-1]
    elder = (lineage.teacher_of(store, source) if source else None) or origin.record
    settings = {option: elder.recipe[option] for option in _INHERITED} if elder and aug else {}
    if elder and elder.architecture == config["architecture"]:
        size = elder.recipe["img_size"]
    elif config.get("fixed_input_size") or origin.record:
        size = native
    else:
        size = (source and source.img_size) or survey.img_size(native, device)
    return settings | {"img_size": size}


def plan(
    asked: dict[str, Any],
    survey: Survey,
    device: torch.device,
    ranks: int,
    network: nn.Module,
    *,
    pretrained: bool,
    relabelled: bool,
) -> Recipe:
    """Fill in what was not `asked` for. That must include the image size, precision and drop rates."""
    gpu, small = device.type == "cuda", survey.small
    distinct = survey.labeled + survey.pseudo_labeled
    flops = max(1, count_flops(network, (models.channels(network), asked["img_size"], asked["img_size"])))

    roomy = (1024 if asked["img_size"] <= 64 else 128 * ranks) if gpu else 64
    batch = asked.get("batch_size", int(np.clip(2 ** round(math.log2(4 * math.sqrt(distinct))), 32, roomy)))
    require(batch >= 2 * ranks, f"{ranks} ranks share each batch, so --batch-size must be at least {2 * ranks}.")
    # Small sets need many passes and large ones few. Scratch needs more, and a GPU can afford more still.
    effort = (4 if gpu else 1) if pretrained else (60 if gpu else 4)
    effort *= 3 if gpu and not pretrained and relabelled else 1  # relabelling keeps paying there
    samples = max(SAMPLES * effort * math.sqrt(distinct), (3 if pretrained else 10) * distinct)
    if device.type == "cpu":  # a large model gets fewer passes rather than hours, but always one
        samples = max(min(samples, _FLOPS_PER_CORE * cores() / flops), distinct)
    steps = asked.get("steps", 10 * math.ceil(samples / batch / 10))

    noise: dict[str, Any] = {
        "min_crop": 1.0 if small else 0.35,
        "shift": 0.125 if small else 0.0,
        "hflip": 0.5,
        "vflip": 0.0,
        "ops": 2,
        "magnitude": 10.0,
        "color": True,
        "cutout": 0.5 if small else 0.0,
    } | ({} if asked["aug"] else _NO_NOISE)
    defaults = {
        "ratio": 3.0 if survey.pseudo_labeled < 10 * survey.labeled else 7.0,
        "lr": _learning_rate(network, pretrained, batch),
        "weight_decay": 0.05,
        "ema_decay": max(0.0, 1 - 20 / steps),
        "noise": Noise(**{name: asked.get(name, value) for name, value in noise.items()}),
        "batch_size": batch,
        "steps": steps,
        "compile": worth_compiling(device, asked["precision"], flops * steps * batch, training=True),
    }
    settings = defaults | asked
    return Recipe(**{field.name: settings[field.name] for field in fields(Recipe)})


def _learning_rate(network: nn.Module, pretrained: bool, batch: int) -> float:
    if not models.has_batch_norm(network):
        return 1e-4 if pretrained else 1e-3
    if not pretrained:
        return 4e-3
    # Behind batch norm only a step's size relative to the weights matters, and published weights vary tenfold.
    scale = np.median([weight.std().item() for weight in network.parameters() if weight.ndim == 4])
    return float(f"{np.clip(scale / 50, 1e-4, 2e-3) * min(1, batch / 64):.1g}")


def views(network: nn.Module, size: int, survey: Survey) -> tuple[Preprocessing, Preprocessing]:
    """How the trained model will see an image, and the larger canvas that its training crops are taken from."""
    native = Preprocessing.of(network)
    crop_pct = 1.0 if survey.small else min(native.crop_pct, 1.0)
    view = replace(native, input_size=(native.input_size[0], size, size), crop_pct=crop_pct, crop_mode="center")
    side = int(size / crop_pct)
    shape = round(side * max(1, 1 / survey.aspect)), round(side * max(1, survey.aspect))
    return view, replace(view, input_size=(3, *shape), crop_pct=1.0)
