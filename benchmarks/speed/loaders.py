"""The peers for images: timm's loader and NVIDIA's DALI, as their own examples use them. They store nothing."""

import os
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, islice, repeat
from typing import Any

import timm
import timm.optim
import torch
from torch.nn import functional

import nslabels.vision  # noqa: F401 (which registers nsnet)
from benchmarks.speed.timing import Ticks, tick
from nslabels.threads import cores
from nslabels.vision.device import DTYPES, pick_device, pick_precision

DEVICE = pick_device(None)
GPU = DEVICE.type == "cuda"


def infer(model: str, batch: int, loader: str, tuned: bool, compiled: bool) -> Ticks:
    """`tuned` is channels-last, and half precision where the hardware has it."""
    network = timm.create_model(model, pretrained="." in model).eval()
    config = timm.data.resolve_model_data_config(network)
    forward, layout = _prepared(network, tuned, compiled)
    batches = _dali(config, batch, training=False) if loader == "dali" else _timm(config, batch)
    ticks, done = Ticks(), 0
    with torch.no_grad(), _autocast(tuned, training=False):
        for images in batches:
            done += len(forward(images.to(DEVICE, memory_format=layout)).softmax(1).topk(10).values.cpu())
            tick(ticks, done)
    return ticks


def train(
    model: str, size: int, batch: int, steps: int, classes: int, loader: str, tuned: bool, compiled: bool
) -> Ticks:
    """With RandAugment, dropout and stochastic depth, on soft targets, by timm's default optimiser."""
    network = timm.create_model(model, num_classes=classes, drop_rate=0.2, drop_path_rate=0.1)
    config = timm.data.resolve_model_data_config(network) | {"input_size": (3, size, size)}
    forward, layout = _prepared(network, tuned, compiled)
    noise = {"is_training": True, "auto_augment": "rand-m9-n2", "color_jitter": None}
    batches = _dali(config, batch, training=True) if loader == "dali" else _timm(config, batch, **noise)
    optimizer = timm.optim.create_optimizer_v2(network, "sgd", 0.01)
    targets, ticks = torch.rand(batch, classes, device=DEVICE).softmax(1), Ticks()
    for step, images in enumerate(islice(batches, steps), 1):
        with _autocast(tuned, training=True):
            loss = functional.cross_entropy(forward(images.to(DEVICE, memory_format=layout)), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not GPU or step % 10 == 0 or step == steps:
            loss.item()
            tick(ticks, step * batch)
    return ticks


def _autocast(tuned: bool, *, training: bool) -> torch.autocast:
    precision = pick_precision("auto", DEVICE, training=training) if tuned else "fp32"
    half = precision != "fp32"
    return torch.autocast(DEVICE.type, DTYPES[precision] if half else None, enabled=half)


def _prepared(network: Any, tuned: bool, compiled: bool) -> tuple[Any, torch.memory_format]:
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if tuned else torch.contiguous_format
    network.to(DEVICE, memory_format=layout)
    return torch.compile(network) if compiled else network, layout


def _timm(config: dict[str, Any], batch: int, **noise: Any) -> Iterator[torch.Tensor]:
    devices: dict[str, Any] = {"use_prefetcher": GPU, "pin_memory": GPU, "device": DEVICE}
    dataset = timm.data.create_dataset("", "pool")
    loader = timm.data.create_loader(dataset, batch_size=batch, num_workers=cores(), **devices, **config, **noise)
    return (images for images, _ in (chain.from_iterable(repeat(loader)) if noise else loader))


def _dali(config: dict[str, Any], batch: int, *, training: bool) -> Iterator[torch.Tensor]:
    dali, plugin = import_module("nvidia.dali"), import_module("nvidia.dali.plugin.pytorch")
    files, size = sorted(f"pool/{name}" for name in os.listdir("pool")), config["input_size"][1]

    def graph() -> Any:
        encoded, _ = dali.fn.readers.file(files=files, labels=[0] * len(files), random_shuffle=training)
        if training:
            images = dali.fn.decoders.image_random_crop(encoded, device="mixed")
            images = dali.fn.resize(images, size=[size, size])
            augment = import_module("nvidia.dali.auto_aug.rand_augment").rand_augment
            images = augment(images, n=2, m=9, shape=[size, size])
        else:
            images, short = dali.fn.decoders.image(encoded, device="mixed"), int(size / config["crop_pct"])
            images = dali.fn.resize(images, resize_shorter=short, interp_type=dali.types.INTERP_CUBIC)
        levels = {name: [255 * value for value in config[name]] for name in ("mean", "std")}
        form = {"crop": [size, size], "dtype": dali.types.FLOAT16, "output_layout": "HWC"}
        return dali.fn.crop_mirror_normalize(images, **levels, **form)

    settings = {"batch_size": batch, "num_threads": max(1, cores() - 2), "device_id": 0, "prefetch_queue_depth": 3}
    batches = plugin.DALIGenericIterator(dali.pipeline_def(**settings, enable_conditionals=training)(graph)(), ["x"])
    return (each[0]["x"].permute(0, 3, 1, 2) for each in islice(batches, None if training else len(files) // batch))
