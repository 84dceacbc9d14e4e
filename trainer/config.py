"""A training's settings: the user's options, with the rest picked from the data, the device and the teacher."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import nn

from nslabels.errors import require
from nslabels.options.base import Options, declarations
from nslabels.options.shared import Precision
from nslabels.options.training import LEARNING, NOISE, PSEUDO_LABELS, SCHEDULE, TrainingOptions, TrainOptions
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Model
from nslabels.store.tables import Ids
from nslabels.threads import cores
from nslabels.vision import models
from nslabels.vision.backend import count_flops, max_training_batch, worth_compiling
from nslabels.vision.device import pick_precision
from nslabels.vision.preprocessing import Preprocessing

SAMPLES = 600  # training sees this many samples, times the square root of the number of distinct images
_TINY_SIDE = 48  # px: below this an nsnet suits the images
_SMALL_SIDE = 96  # px: below this random crops shift the image, and do not zoom in
_FLOPS_PER_CORE = 2e13  # of forward passes, which is about 20 minutes of training
_NO_AUGMENT = TrainOptions(min_crop=1, shift=0, hflip=0, vflip=0, ops=0, cutout=0)

Kind = TypeVar("Kind", bound=Options)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainOptions):
    """The options of `train` once every default has been picked, so that none of these is None."""

    img_size: int
    steps: int
    batch_size: int
    ratio: float
    lr: float
    weight_decay: float
    ema_decay: float
    temperature: float
    compile: bool

    def recipe(self) -> dict[str, object]:
        """Return the settings that are stored with the model."""
        names = names_in(SCHEDULE, LEARNING, NOISE, PSEUDO_LABELS)
        return {name: getattr(self, name) for name in [*names, "precision", "compile"]}


def names_in(*groups: str) -> list[str]:
    """Return the names of `train`'s options in these groups."""
    return [each.name for each in declarations(TrainOptions) if each.option.group in groups]


def with_defaults(options: Kind, defaults: Kind) -> Kind:
    """Return `options`, with each one that is None taken from `defaults`."""
    return replace(options, **{name: value for name, value in vars(defaults).items() if getattr(options, name) is None})


def copy_options(source: TrainingOptions | Model, names: list[str]) -> TrainOptions:
    """Return the named options of a command, or of a stored model's recipe, as options of `train`."""
    values = source.recipe if isinstance(source, Model) else vars(source)
    return TrainOptions(**{name: values[name] for name in names if name in values})


@dataclass(frozen=True, kw_only=True)
class DataStats:
    """What the defaults need to know of the training images."""

    labeled: int
    pseudo_labeled: int  # distinct images
    side: int  # the median image's shorter side
    aspect: float  # width over height, as far from square as nearly all the images go

    @classmethod
    def measure(cls, images: Images, labeled: Ids, pseudo_labeled: Ids) -> "DataStats":
        """Measure about a thousand images of each kind. Those that were registered unread have no stored size."""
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


def default_model(stats: DataStats, device: torch.device) -> str:
    """Return the model to train when none is named. With few labels, ImageNet weights win even at 32 px."""
    many_labels = stats.labeled >= 2000
    if stats.side < 32 or (stats.side < _TINY_SIDE and many_labels):
        return "nsnet64" if device.type == "cuda" else "nsnet32" if many_labels else "nsnet16"
    return "resnet50.a1_in1k" if device.type == "cuda" else "resnet18.a1_in1k"


def default_img_size(spec: models.ModelSpec, teacher_size: int | None, stats: DataStats, device: torch.device) -> int:
    """Return the input size for a network that has not trained on these images before."""
    native = int(spec.config["input_size"][-1])
    if spec.config.get("fixed_input_size") or spec.record:
        return native
    if teacher_size:
        return teacher_size
    if native < _TINY_SIDE:
        return int(np.clip(stats.side, 16, 64))
    wanted = 2 * stats.side if device.type == "cuda" else min(stats.side, 128 if device.type == "cpu" else 224)
    return min(native, max(64, 32 * round(wanted / 32)))


def inherit(options: TrainOptions, spec: models.ModelSpec, elder: Model | None) -> TrainOptions:
    """Fill in what follows from `elder`, which is the teacher or else the model that training continues."""
    if elder is None:
        return options
    # Flips and colour say what leaves a class unchanged, whichever network learns it.
    names = ["hflip", "vflip", "color"] if options.aug else []
    if elder.architecture == spec.config["architecture"]:
        names.append("img_size")
    return with_defaults(options, copy_options(elder, names))


def resolve(
    options: TrainOptions,
    stats: DataStats,
    network: nn.Module,
    device: torch.device,
    ranks: int,
    *,
    pretrained: bool,
    relabelled: bool,
) -> TrainConfig:
    """Pick every remaining default. `options` already has the image size and the rates of dropout."""
    assert options.img_size is not None
    gpu = device.type == "cuda"
    small = stats.side < _SMALL_SIDE
    distinct = stats.labeled + stats.pseudo_labeled
    shape = models.channels(network), options.img_size, options.img_size
    flops = max(1, count_flops(network, shape))

    largest = (1024 if options.img_size <= 64 else 128 * ranks) if gpu else 64
    precision = pick_precision(options.precision, device, training=True)
    if device.type != "cpu" and not options.batch_size:
        largest = min(largest, ranks * max(2, max_training_batch(network, shape, device, precision)))
    batch_size = options.batch_size or int(np.clip(2 ** round(math.log2(4 * math.sqrt(distinct))), 32, largest))
    require(batch_size >= 2 * ranks, f"{ranks} ranks share each batch, so --batch-size must be at least {2 * ranks}.")

    # Small sets need many passes and large ones few. Training from scratch needs more, and a GPU can afford more still.
    effort = (4 if gpu else 1) if pretrained else ((180 if relabelled else 60) if gpu else 4)
    samples = max(SAMPLES * effort * math.sqrt(distinct), (3 if pretrained else 10) * distinct)
    if device.type == "cpu":  # a large model gets fewer passes rather than hours, but always one
        samples = max(min(samples, _FLOPS_PER_CORE * cores() / flops), distinct)
    steps = options.steps or 10 * math.ceil(samples / batch_size / 10)

    defaults = TrainOptions(
        steps=steps,
        batch_size=batch_size,
        ratio=3 if stats.pseudo_labeled < 10 * stats.labeled else 7,
        lr=_default_lr(network, pretrained, batch_size),
        weight_decay=0.05,
        ema_decay=max(0, 1 - 20 / steps),  # it averages over about the last twentieth of the steps
        temperature=1,
        min_crop=1 if small else 0.35,
        shift=0.125 if small else 0,
        cutout=0.5 if small else 0,
        hflip=0.5,
        vflip=0,
        ops=2,
        magnitude=10,
        color=True,
        compile=worth_compiling(device, precision, flops * steps * batch_size, training=True),
    )
    options = with_defaults(options if options.aug else with_defaults(options, _NO_AUGMENT), defaults)
    return TrainConfig(**vars(replace(options, precision=cast(Precision, precision))))


def _default_lr(network: nn.Module, pretrained: bool, batch_size: int) -> float:
    if not models.has_batch_norm(network):
        return 1e-4 if pretrained else 1e-3
    if not pretrained:
        return 4e-3
    # Batch norm cancels the weights' scale, which varies tenfold between published models, while an AdamW step has a
    # fixed size. So the rate is 2% of the convolutions' typical weight, and less for a small batch.
    scale = np.median([weight.std().item() for weight in network.parameters() if weight.ndim == 4])
    return float(f"{np.clip(scale / 50, 1e-4, 2e-3) * min(1, batch_size / 64):.1g}")


def preprocessings(network: nn.Module, size: int, stats: DataStats) -> tuple[Preprocessing, Preprocessing]:
    """Return the trained model's preprocessing, and that of the larger image which random crops are taken from."""
    native = Preprocessing.of(network)
    crop_pct = 1.0 if stats.side < _SMALL_SIDE else min(native.crop_pct, 1.0)
    final = replace(native, input_size=(native.input_size[0], size, size), crop_pct=crop_pct, crop_mode="center")
    side = int(size / crop_pct)
    height = round(side * max(1, 1 / stats.aspect))
    width = round(side * max(1, stats.aspect))
    return final, replace(final, input_size=(3, height, width), crop_pct=1.0)
