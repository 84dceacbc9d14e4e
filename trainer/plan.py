"""What a run is going to do and about how long that takes, worked out before any model is loaded."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from nslabels.errors import NslabelsError
from nslabels.heads.fit import pool_sample
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import as_tuple
from nslabels.options.training import RunOptions
from nslabels.store import Store
from nslabels.store.features import TO_EMBED, Features, tables_of
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.records import Model
from nslabels.threads import cores
from nslabels.trainer import config
from nslabels.trainer.config import DataStats
from nslabels.trainer.job import Context
from nslabels.trainer.teacher import TeacherChoice
from nslabels.vision import models
from nslabels.vision.backbone import planned_input
from nslabels.vision.device import DTYPES

# What embedding may cost by default. It is in FLOPs and not seconds, so that a run is repeatable. For each core of a
# CPU it is about 8 minutes in half precision and 17 in fp32, and for a GPU about 10 on a recent one.
_EMBEDDING_FLOPS = {"fp32": 0.8e14, "half": 2.2e14, "gpu": 2e16}
_EMBEDDING_SHARE = 0.6  # of `--minutes`
_EFFICIENCY = 0.5  # of a network's passes, against one large matrix product
_SMALL_STUDENT = "resnet18.a1_in1k"
_MAX_SIDE_FOR_SMALL_STUDENT = 96
_MAX_CLASSES_FOR_SMALL_STUDENT = 20


@dataclass(frozen=True, kw_only=True)
class Plan(NotebookDisplay):
    """The result of `run` with `dry_run`."""

    steps: pa.Table  # step, seconds
    seconds: float
    notes: list[str]

    def describe(self) -> str:
        rows = self.steps.to_pylist()
        lines = [f"  {number}. {row['step']} ({_duration(row['seconds'])})" for number, row in enumerate(rows, 1)]
        return "\n".join([f"The plan, which should take {_duration(self.seconds)}:", *lines])


def within_budget(ctx: Context, options: RunOptions, backbones: list[str]) -> list[str]:
    """Return the first of `backbones`, and as many of the others, in order, as there is time to embed with."""
    kind = "gpu" if ctx.device.type != "cpu" else "fp32" if ctx.precision == "fp32" else "half"
    left = _EMBEDDING_FLOPS[kind] * (cores() if ctx.device.type == "cpu" else ctx.ranks.size)
    if options.minutes:
        left = _EMBEDDING_SHARE * 60 * options.minutes * _flops_per_second(ctx)
    kept: list[str] = []
    for name in backbones:
        with suppress(NslabelsError):  # its configuration can't be downloaded
            if (cost := _embedding_flops(ctx, name)) <= left or not kept:
                kept.append(name)
                left -= cost
    return kept or backbones[:1]


def default_students(store: Store, teacher: Model, stats: DataStats) -> list[str]:
    """Return the students of a head on frozen features, smallest first. The last is the teacher itself, fine-tuned."""
    return [_SMALL_STUDENT, teacher.name] if small_network_may_win(store, teacher, stats) else [teacher.name]


def count_rounds(options: RunOptions, networks: int, device: torch.device, *, fresh: bool) -> int:
    """Return the most students that a run trains. `fresh` is whether each starts again from its teacher's start."""
    listed = max(networks, len(as_tuple(options.ratio)))
    usual = 3 if options.paper or (device.type == "cuda" and fresh) else 1
    return options.rounds or (listed if listed > 1 else usual)


def small_network_may_win(store: Store, head: Model, stats: DataStats) -> bool:
    """Return whether a small network may beat a head on frozen features.

    If a middle layer suited the images best, they are unlike the backbone's own, and a network that trains on them in
    full can do better. On small images of a few classes, a short training is enough for that.
    """
    blocks = [layer for layer in store.catalog.get(Features, head.features).layers if layer.startswith("block")]
    return _suits_small_network(stats, len(store.classes(head.classes))) and head.layer in blocks[:-1]


def _suits_small_network(stats: DataStats, classes: int) -> bool:
    return stats.side < _MAX_SIDE_FOR_SMALL_STUDENT and classes <= _MAX_CLASSES_FOR_SMALL_STUDENT


def make_plan(ctx: Context, options: RunOptions, teacher: TeacherChoice, stats: DataStats) -> Plan:
    """List the run's steps, each with its FLOPs turned into seconds by a quick measurement of the device."""
    to_label = Images(ctx.store).table.count_rows(TO_LABEL)
    steps: list[tuple[str, float]] = []
    network = teacher.stored or config.default_model(stats, ctx.device)
    if teacher.backbones:
        network, *others = within_budget(ctx, options, list(teacher.backbones))
        steps.append((f"Fit a head on the frozen features of {network}, and label the pool", _flops_left(ctx, network)))
        for name in others:
            steps.append((f"Try {name} on the labels and, if it helps, fit a better head", _flops_left(ctx, name)))
            network = name
    elif teacher.fine_tune is not None:
        network = str(teacher.fine_tune.get("model") or _trained_init(teacher.fine_tune) or network)
        flops, samples = _training(ctx, options, network, replace(stats, pseudo_labeled=0), frozen=False)
        steps.append((f"Train a teacher from {network}, and label the pool", flops * (3 * samples + to_label)))
    elif teacher.stored:
        steps.append((f"Label the pool with {network}", planned_input(ctx.store, network, ctx.device)[1] * to_label))
    else:
        steps.append((f"Start from the imported labels of iteration {teacher.imported}", 0))

    stored = ctx.store.catalog.find(Model, network)
    frozen = bool(teacher.backbones or (stored and stored.is_head)) and not options.student
    from_scratch = options.init == "scratch" or not models.resolve(ctx.store, network).pretrained
    under_head = bool(teacher.backbones or (stored and stored.is_head))
    students = list(as_tuple(options.student)) or [network]
    classes = len(teacher.prompts or Images(ctx.store).class_counts())
    if frozen and _suits_small_network(stats, classes) and options.warm is None:
        students.insert(0, _SMALL_STUDENT)
    count = count_rounds(options, len(students), ctx.device, fresh=not (options.warm or from_scratch or under_head))
    students = (students + students[-1:] * count)[:count]
    for name in students:
        flops, samples = _training(ctx, options, name, stats, frozen=frozen and name == network)
        samples = options.steps * (options.batch_size or 64) if options.steps else samples
        # A backward pass costs two forward ones, and relabelling about one more.
        start = "the teacher" if name == network else name
        condition = ", if the head is on a middle layer" if frozen and name != network else ""
        steps.append((f"Train a noised student from {start}{condition}", 4 * flops * samples))
    if options.control and stats.labeled:
        steps.append(("Train a control on the labelled images alone", 0.75 * steps[-1][1]))

    seconds = np.array([flops for _, flops in steps]) / _flops_per_second(ctx) + 5  # each loads and saves a model
    if options.minutes:
        seconds *= 60 * options.minutes / seconds.sum()
    table = pa.table({"step": [text for text, _ in steps], "seconds": seconds.round()})
    return Plan(steps=table, seconds=float(seconds.sum().round()), notes=ctx.reporter.notes)


def _trained_init(options: dict[str, object]) -> object:
    return options.get("init") if options.get("init") not in ("scratch", "pretrained") else None


def _embedding_flops(ctx: Context, backbone: str) -> float:
    """Return the cost of a pass over all the images, since that is needed if the backbone comes to carry the head."""
    return float(planned_input(ctx.store, backbone, ctx.device)[1] * Images(ctx.store).table.count_rows(TO_EMBED))


def _flops_left(ctx: Context, backbone: str) -> float:
    """Return the part of that cost which cached features do not save."""
    cached = max((table.count for table in tables_of(ctx.store) if table.backbone == backbone), default=0)
    return _embedding_flops(ctx, backbone) * max(0, 1 - cached / Images(ctx.store).table.count_rows(TO_EMBED))


def _training(ctx: Context, options: RunOptions, name: str, stats: DataStats, *, frozen: bool) -> tuple[int, float]:
    """Return the FLOPs of one image's forward pass, and how many samples a training has by default."""
    spec = models.resolve(ctx.store, name)
    size = options.img_size or config.default_img_size(ctx.store, spec, None, stats, ctx.device)
    flops = planned_input(ctx.store, name, ctx.device, size)[1]
    kind = config.InitialWeights(pretrained=spec.pretrained, relabelled=stats.pseudo_labeled > 0, continues_head=frozen)
    return flops, config.default_samples(stats, flops, ctx.device, kind)


def measure_data(ctx: Context) -> DataStats:
    """Measure the labelled images and the pool."""
    images = Images(ctx.store)
    stats = DataStats.measure(images, images.labeled()["id"].to_numpy(), pool_sample(images, 0))
    return replace(stats, pseudo_labeled=images.table.count_rows("selectable"))


def _flops_per_second(ctx: Context) -> float:
    """Estimate a network's speed on all the ranks, from the fastest of a few matrix products."""
    side = 768 if ctx.device.type == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=DTYPES[ctx.precision], device=ctx.device)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * side**3 / min(times) * ctx.ranks.size


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(5, 5 * round(seconds / 5))} seconds"
    return f"about {seconds / 60:.0f} minutes" if seconds < 5400 else f"about {seconds / 3600:.1f} hours"
