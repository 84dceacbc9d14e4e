"""A training's settings: the user's options, with the rest picked from the data, the device and the teacher."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import nn

from nslabels.errors import require
from nslabels.options.base import Options, declarations
from nslabels.options.shared import Precision
from nslabels.options.training import LEARNING, NOISE, PSEUDO_LABELS, SCHEDULE, TrainingOptions, TrainOptions
from nslabels.store import Store
from nslabels.store.images import Images
from nslabels.store.reader import File, ImageReader
from nslabels.store.records import Model
from nslabels.store.tables import Ids
from nslabels.threads import cores
from nslabels.vision import models
from nslabels.vision.backbone import planned_input
from nslabels.vision.backend import count_flops, max_training_batch, worth_compiling
from nslabels.vision.device import pick_precision
from nslabels.vision.preprocessing import Preprocessing

SAMPLES = 600  # training sees this many samples, times the square root of the number of distinct images
_TINY_SIDE = 48  # px: below this an nsnet suits the images
_SMALL_SIDE = 96  # px: below this random crops shift the image, and do not zoom in
_CPU_SIDE = 128  # px: the most that a CPU trains at by default
_FLOPS_PER_CORE = 2e13  # of forward passes, which is about 20 minutes of training
_NO_AUGMENT = TrainOptions(min_crop=1, shift=0, hflip=0, vflip=0, ops=0, cutout=0)
_HEAD_SHARE = 0.3  # of those FLOPs, for fine-tuning a head on frozen features
_GENTLE = TrainOptions(lr=3e-5, ops=1, magnitude=5, cutout=0)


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
    layer_decay: float
    freeze: float
    temperature: float
    compile: bool

    def recipe(self) -> dict[str, object]:
        """Return the settings that are stored with the model."""
        names = names_in(SCHEDULE, LEARNING, NOISE, PSEUDO_LABELS)
        return {name: getattr(self, name) for name in [*names, "precision", "compile"]}


def names_in(*groups: str) -> list[str]:
    """Return the names of `train`'s options in these groups."""
    return [each.name for each in declarations(TrainOptions) if each.option.group in groups]


def with_defaults[Kind: Options](options: Kind, defaults: Kind) -> Kind:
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


@dataclass(frozen=True, kw_only=True)
class InitialWeights:
    """What the defaults need to know of the starting weights."""

    pretrained: bool
    relabelled: bool = False  # the pool will be relabelled as the model trains
    continues_head: bool = False  # it fine-tunes a head on frozen features, which is good already


def default_model(stats: DataStats, device: torch.device) -> str:
    """Return the model to train when none is named. With few labels, ImageNet weights win even at 32 px."""
    many_labels = stats.labeled >= 2000
    if stats.side < 32 or (stats.side < _TINY_SIDE and many_labels):
        return "nsnet64" if device.type == "cuda" else "nsnet32" if many_labels else "nsnet16"
    return "resnet50.a1_in1k" if device.type == "cuda" else "resnet18.a1_in1k"


def default_img_size(
    store: Store, spec: models.ModelSpec, teacher_size: int | None, stats: DataStats, device: torch.device
) -> int:
    """Return the input size, which is its width, for a network that has not trained on these images before."""
    native = int(spec.config["input_size"][-1])
    if spec.record:
        return native
    if spec.config.get("fixed_input_size"):  # a foundation model, with no head, is often published at a huge size
        return (
            planned_input(store, spec.name, device)[0] if spec.pretrained and not spec.config["num_classes"] else native
        )
    if teacher_size:
        return teacher_size
    if native < _TINY_SIDE:
        return int(np.clip(stats.side, 16, 64))
    wanted = 2 * stats.side if device.type == "cuda" else min(stats.side, _CPU_SIDE if device.type == "cpu" else 224)
    return min(native, max(64, 32 * round(wanted / 32)))


def distilling_img_size(
    store: Store, spec: models.ModelSpec, usual: int, stats: DataStats, device: torch.device
) -> int:
    """Return the input size of a head's student. On a CPU a light network can afford more than the `usual` one."""
    if device.type != "cpu" or spec.record or spec.config.get("fixed_input_size") or usual < _CPU_SIDE:
        return usual
    samples = SAMPLES * math.sqrt(stats.labeled + stats.pseudo_labeled)
    sizes = range(32 * (min(stats.side, spec.config["input_size"][-1]) // 32), usual, -32)
    affordable = _FLOPS_PER_CORE * cores() / samples
    return next((size for size in sizes if planned_input(store, spec.name, device, size)[1] <= affordable), usual)


def input_shape(spec: models.ModelSpec, width: int) -> tuple[int, int]:
    """Return the input's height and width. A network that was made for strips keeps their proportions."""
    native_height, native_width = spec.config["input_size"][1:]
    return round(width * native_height / native_width), width


def default_samples(stats: DataStats, flops: int, device: torch.device, start: InitialWeights) -> float:
    """Return how many samples a training sees. `flops` is the cost of one image's forward pass."""
    distinct = stats.labeled + stats.pseudo_labeled
    # Small sets need many passes and large ones few. Training from scratch needs more, and a GPU can afford more still.
    if device.type == "cuda":
        effort = 4 if start.pretrained else 180 if start.relabelled else 60
    else:
        effort = 1 if start.pretrained else 4
    samples = max(SAMPLES * effort * math.sqrt(distinct), (3 if start.pretrained else 10) * distinct)
    if device.type != "cpu":
        return samples
    # On a CPU a large model gets fewer passes rather than hours. Only one that is good already gets less than one.
    affordable = _FLOPS_PER_CORE * cores() / flops
    return min(samples, affordable * _HEAD_SHARE) if start.continues_head else max(min(samples, affordable), distinct)


def inherit(options: TrainOptions, spec: models.ModelSpec, earlier: Model | None) -> TrainOptions:
    """Fill in what follows from `earlier`, which is the teacher or else the model that training continues."""
    if earlier is None:
        return options
    # Flips and colour say what leaves a class unchanged, whichever network learns it.
    names = ["hflip", "vflip", "color"] if options.aug else []
    if earlier.architecture == spec.config["architecture"] and not spec.record:
        names.append("img_size")
    return with_defaults(options, copy_options(earlier, names))


def resolve(
    options: TrainOptions,
    stats: DataStats,
    network: nn.Module,
    size: tuple[int, int],
    device: torch.device,
    ranks: int,
    start: InitialWeights,
) -> TrainConfig:
    """Pick every remaining default. `options` already has the image size and the rates of dropout."""
    shape = models.channels(network), *size
    flops = max(1, count_flops(network, shape))
    precision = pick_precision(options.precision, device, training=True)
    samples = default_samples(stats, flops, device, start)

    largest = 32 if start.continues_head else 64
    if device.type == "cuda":
        largest = 1024 if max(size) <= 64 else 128 * ranks
    if device.type != "cpu" and not options.batch_size:
        largest = min(largest, ranks * max(2, max_training_batch(network, shape, device, precision)))
    root = math.sqrt(stats.labeled + stats.pseudo_labeled)
    batch_size = options.batch_size or int(np.clip(2 ** round(math.log2(4 * root)), 32, largest))
    require(batch_size >= 2 * ranks, f"{ranks} ranks share each batch, so --batch-size must be at least {2 * ranks}.")
    steps = options.steps or 10 * math.ceil(samples / batch_size / 10)

    small = stats.side < _SMALL_SIDE
    defaults = TrainOptions(
        steps=steps,
        batch_size=batch_size,
        ratio=3 if stats.pseudo_labeled < 10 * stats.labeled else 7,
        lr=_default_lr(network, start.pretrained, batch_size),
        layer_decay=0.75 if start.pretrained and not models.has_batch_norm(network) else 1,
        freeze=0.5 if start.continues_head and device.type == "cpu" else 0,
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
    if not options.aug:
        options = with_defaults(options, _NO_AUGMENT)
    if start.continues_head:
        options = with_defaults(options, replace(_GENTLE, min_crop=1 if small else 0.6))
    options = with_defaults(options, defaults)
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


def preprocessings(network: nn.Module, size: tuple[int, int], stats: DataStats) -> tuple[Preprocessing, Preprocessing]:
    """Return the trained model's preprocessing, and that of the larger image which random crops are taken from."""
    native = Preprocessing.of(network)
    crop_pct = 1.0 if stats.side < _SMALL_SIDE else min(native.crop_pct, 1.0)
    final = replace(native, input_size=(native.input_size[0], *size), crop_pct=crop_pct)
    if native.crop_mode == "squash" or size[0] != size[1]:  # it goes on seeing images in the shape that it knows
        return final, replace(final, input_size=(3, int(size[0] / crop_pct), int(size[1] / crop_pct)), crop_pct=1.0)
    final = replace(final, crop_mode="center")
    side = int(size[0] / crop_pct)
    height = round(side * max(1, 1 / stats.aspect))
    width = round(side * max(1, stats.aspect))
    return final, replace(final, input_size=(3, height, width), crop_pct=1.0)
