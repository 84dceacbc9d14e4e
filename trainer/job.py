"""Setting up one model's training: everything is read, checked and decided here, before the first step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nslabels.errors import NslabelsError, counted, listing, require
from nslabels.limits import check_classes
from nslabels.options.training import TrainingOptions, TrainOptions
from nslabels.progress import Reporter
from nslabels.selection.leaks import require_trainable
from nslabels.sources.near_copies import TrainingReader
from nslabels.store import Store, lineage
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest, key_of
from nslabels.trainer import config, data, model
from nslabels.trainer.checkpoint import Checkpoint, summary_writer
from nslabels.trainer.config import DataStats, TrainConfig
from nslabels.trainer.data import TrainLoader, TrainSet
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import pick_precision, seeded
from nslabels.vision.distributed import Ranks, launch
from nslabels.vision.hardware import hardware
from nslabels.vision.labelling import Labeller
from nslabels.vision.models import Classifier, ModelSpec, count_parameters
from nslabels.vision.preprocessing import Preprocessing
from nslabels.vision.sample import checked_loader, checked_precision


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where training happens. Every rank has its own, and all of them run the same code."""

    store: Store
    device: torch.device
    precision: str  # of inference; training may pick another
    ranks: Ranks
    reporter: Reporter
    caches: ImageCaches = field(default_factory=ImageCaches)  # decoded images, kept from one model to the next
    run: int | None = None  # the number of the run that this is part of

    def labeller(self) -> Labeller:
        """Return what embeds and labels images here."""
        return Labeller(
            store=self.store,
            device=self.device,
            precision=self.precision,
            ranks=self.ranks,
            reporter=self.reporter,
            caches=self.caches,
        )

    def on_rank0[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0 alone. Afterwards every rank has its result, and sees what it wrote to the store."""
        result = self.ranks.run_on_rank0(work)
        self.store.catalog.refresh()
        return result


@contextmanager
def open_context[Given: TrainingOptions](command: Callable[[Given], object], options: Given) -> Iterator[Context]:
    """Open the store and the device. With `devices`, other processes are started, and each calls `command` too."""
    if options.tensorboard is not None:
        summary_writer()
    store = Store.open(options.store)
    # An earlier cell of a notebook may have turned gradients off.
    with launch(command, options) as ranks, torch.inference_mode(False), torch.enable_grad():
        ranks.require_store(store)
        device = ranks.device(options.device)
        precision = pick_precision(options.precision, device)
        reporter = Reporter(options.progress)
        with hardware(device).true_fp32():  # backward passes too, which run outside autocast
            yield Context(store=store, device=device, precision=precision, ranks=ranks, reporter=reporter)


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """One model's training, ready to start."""

    config: TrainConfig
    spec: ModelSpec
    start: Classifier  # the network before its first step
    has_trained_head: bool
    pre_crop: Preprocessing  # of the images that the random crops are taken from
    stats: DataStats
    images: Images
    labeled: TrainSet | None
    manifest: Manifest | None  # the first, if the pool is to be relabelled along the way
    pseudo_labeled: TrainSet | None
    source: Iteration | None  # the labels behind that manifest
    checkpoint: Checkpoint
    resumed: dict[str, Any] | None  # the checkpoint's contents, if this training was stopped before
    inputs: list[str | None]  # digests of the starting weights, the labelled images and the manifest
    key: str  # of the command and those inputs

    def loader(self, ctx: Context, manifest: Manifest | None) -> TrainLoader:
        """Return a loader of the labelled images and the manifest's, mixed at the config's ratio."""
        pseudo = (manifest == self.manifest and self.pseudo_labeled) or _read_manifest(ctx, manifest, self.config)
        sets = list(zip(filter(None, [self.labeled, pseudo]), self.batch_split(), strict=True))
        # Both versions are pinned, so `gc` can't take them from under a long training.
        images = Images(ctx.store, max(self.images.version, manifest.images_version if manifest else 0))
        first = self.pseudo_labeled or sets[0][0]  # the same for every manifest, so that they share decoded images
        decoder = checked_loader(TrainingReader(images), self.pre_crop, ctx.device, first.ids, ctx.reporter)
        loader = TrainLoader(decoder, sets, ctx.device, self.config.seed)
        samples = self.config.steps * self.config.batch_size / ctx.ranks.size
        if ctx.run or sum(len(each.ids) for each, _ in sets) <= samples:  # else most images are read only once
            loader.cache(ctx.caches, ctx.reporter)
        return loader

    def batch_split(self) -> list[int]:
        """Return how many of a batch's images are labelled and pseudo-labelled, or its size if all are of one kind."""
        size = self.config.batch_size
        if not (self.labeled and self.manifest):
            return [size]
        labeled = min(max(1, round(size / (1 + self.config.ratio))), size - 1)
        return [labeled, size - labeled]


def prepare(
    ctx: Context, options: TrainOptions, manifest: Manifest | None, command: object, pool: int | None = None
) -> TrainJob:
    """Set up a training. It carries on from the checkpoint of an earlier one with the same `command`.

    `pool` is the number of pool images, for a student that will learn from a series of manifests.
    """
    store = ctx.store
    source = store.iteration(manifest.iteration) if manifest else None
    pseudo = _read_manifest(ctx, manifest, options)
    checkpoint = Checkpoint(store, [command, ctx.device.type])
    resumed = None if options.restart else checkpoint.load()
    images = Images(store)
    if resumed:
        # These two defaults depend on the machine, and a job may resume on another.
        options = replace(options, steps=resumed["steps"], batch_size=resumed["batch_size"])
        if ctx.run:  # labels given since then reach the student through its next manifest
            images = Images(store, resumed["images_version"])
    classes = _classes(images, source, strict=not ctx.run)  # a class that arrives during a run stops nothing
    labeled = None if options.pseudo_only else data.labeled_set(images, classes, options.smoothing)
    stats = DataStats.measure(images, *(each.ids if each else np.empty(0, np.int64) for each in (labeled, pseudo)))

    spec = model.choose_start(store, options, source, config.default_model(stats, ctx.device))
    teacher = lineage.teacher_of(store, source) if source else None
    options = config.inherit(options, spec, teacher or spec.record)
    whole = replace(stats, pseudo_labeled=pool or stats.pseudo_labeled)
    under_head = bool(teacher and teacher.is_head)  # whose own size suits only its backbone
    teacher_size = source.img_size if source and not under_head else None
    width = options.img_size or config.default_img_size(store, spec, teacher_size, stats, ctx.device)
    if under_head and not options.img_size:
        width = config.distilling_img_size(store, spec, width, whole, ctx.device)
    options = replace(options, img_size=width)
    size = config.input_shape(spec, width)
    # A run's student that continues a model from scratch has as much to learn as one that starts from scratch.
    line = lineage.parents(store, spec.record if spec.pretrained else None)
    kind = config.InitialWeights(
        pretrained=spec.pretrained and (not pool or all(each.pretrained for each in line)),
        relabelled=bool(pool),
        continues_head=any(each.is_head for each in line),
    )
    if kind.continues_head:  # such a head reads faint directions of the features, which dropout would drown
        options = config.with_defaults(options, TrainOptions(drop=0))
    with seeded(ctx.device, options.seed):
        network = model.build_network(spec, options, size)
        has_trained_head = model.set_classes(network, spec, classes)
        options = model.with_real_drop_rates(network, spec, options, size, ctx.reporter)

    resolved = config.resolve(options, whole, network, size, ctx.device, ctx.ranks.size, kind)
    preprocessing, pre_crop = config.preprocessings(network, size, stats)
    start = Classifier(name="", network=network, classes=classes, preprocessing=preprocessing)
    ids = next(each.ids for each in (labeled, pseudo) if each)
    precision = checked_precision(start, TrainingReader(images), ctx.device, resolved.precision, ids, ctx.reporter)
    resolved = replace(resolved, precision=precision)

    fixed = None if pool else manifest
    inputs = [start.digest, labeled.digest() if labeled else None, fixed.digest if fixed else None]
    if resumed:
        _require_same_inputs(store, resumed, inputs)
    key = key_of([command, inputs, fixed and fixed.iteration])
    ctx.ranks.require_same("settings or data", (key, resolved.recipe()))
    return TrainJob(
        config=resolved,
        spec=spec,
        start=start,
        has_trained_head=has_trained_head,
        pre_crop=pre_crop,
        stats=stats,
        images=images,
        labeled=labeled,
        manifest=manifest,
        pseudo_labeled=pseudo,
        source=source,
        checkpoint=checkpoint,
        resumed=resumed,
        inputs=inputs,
        key=key,
    )


def announce(ctx: Context, job: TrainJob, role: str) -> None:
    """Tell the user what is about to be trained, with the defaults that were picked."""
    settings = job.config
    start = f"from the weights of {job.spec.name}" if job.spec.pretrained else f"from scratch ({job.spec.name})"
    device = ctx.device if ctx.ranks.alone else f"{ctx.ranks.size} ranks of {ctx.device.type}"
    split = job.batch_split()
    mix = f" ({split[0]} labelled, {split[1]} pseudo-labelled)" if len(split) == 2 else ""
    ctx.reporter.note(
        f"Training a {role} {start} at {settings.img_size} px on {device} in {settings.precision}: "
        f"{counted(settings.steps, 'step')} of {settings.batch_size} images{mix}, learning rate {settings.lr:g}. "
        f"Noise: {settings.ops} RandAugment ops of magnitude {settings.magnitude:g}"
        f"{'' if settings.color else ' without colour'}, hflip {settings.hflip:g}, dropout {settings.drop:g}, "
        f"stochastic depth {settings.drop_path:g}."
    )
    teacher = job.source
    parameters = count_parameters(job.start.network)
    if teacher and (parameters < 0.95 * teacher.teacher_parameters or settings.img_size < (teacher.img_size or 0)):
        ctx.reporter.note(
            f"The student ({parameters / 1e6:.1f}M parameters, {settings.img_size} px) is smaller than its teacher "
            f"({teacher.teacher_parameters / 1e6:.1f}M, {teacher.img_size} px). Expect it to approach the teacher "
            "rather than beat it."
        )


def _read_manifest(ctx: Context, manifest: Manifest | None, options: TrainOptions) -> TrainSet | None:
    if manifest is None:
        return None
    images = data.pseudo_labeled_set(ctx.store, manifest, options)
    if not ctx.run:  # a run has only just made it, and a correction that arrives now waits for the next one
        ctx.ranks.run_on_rank0(lambda: require_trainable(ctx.store, manifest, images.ids, ctx.reporter))
    return images


def _classes(images: Images, source: Iteration | None, *, strict: bool) -> list[str]:
    """Return a student's classes, in its teacher's order; or with no teacher, the labelled images' classes."""
    if source:
        classes = images.store.classes(source.classes)
        hint = "Train a new teacher, then run `infer` and `query` again."
        images.require_classes(classes, "The manifest", hint)
        new = sorted(images.class_counts().keys() - set(classes))
        require(
            not new or not strict,
            f"People have labelled images {listing(new)}, which the manifest's teacher lacks. {hint}",
        )
    else:
        classes = sorted(images.class_counts())
        require(
            len(classes) > 1,
            f"A teacher needs labelled images of two classes or more, and the store has {len(classes)}. "
            "Add them with `nslabels add FOLDER --as labeled`, or pass a manifest.",
        )
    check_classes(len(classes), "The model")
    return classes


def _require_same_inputs(store: Store, resumed: dict[str, Any], inputs: list[str | None]) -> None:
    stopped = f"This training was stopped after step {resumed['step']:,}, and"
    if resumed["inputs"][2] != inputs[2]:
        table = store.uri(store.catalog.get(Manifest, resumed["history"]["manifests"][0]).table)
        raise NslabelsError(
            f"{stopped} its manifest has changed since. Pass --restart to start again on the new one; or, to carry "
            f"on, put the old one back: it is {table}.",
        )
    require(
        resumed["inputs"] == inputs,
        f"{stopped} its labelled images or starting weights have changed since. Pass --restart to start again.",
    )
