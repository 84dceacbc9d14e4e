"""`train`: a teacher from the labelled images, or a noised student from those and a manifest."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch

from nslabels import fs
from nslabels.errors import NslabelsError
from nslabels.options.training import TrainOptions
from nslabels.selection.leaks import require_trainable
from nslabels.signals import DeferredSignals
from nslabels.sources.near_copies import find_near_copies
from nslabels.stats import Comparison, compare
from nslabels.store import failures, lineage, manifests, model_files, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.records import Manifest, Metrics, Model
from nslabels.trainer.calibrate import calibrate
from nslabels.trainer.checkpoint import History, MetricsLogger
from nslabels.trainer.data import TrainLoader
from nslabels.trainer.job import Context, TrainJob, announce, open_context, prepare
from nslabels.trainer.loop import Trainer
from nslabels.trainer.model import check_name, imprint_head
from nslabels.vision import models
from nslabels.vision.backbone import load_backbone
from nslabels.vision.device import seeded
from nslabels.vision.distributed import SINGLE_RANK
from nslabels.vision.frozen import HeadJob, embedded_backbones, new_record, train_head
from nslabels.vision.hardware import is_out_of_memory
from nslabels.vision.models import Classifier
from nslabels.vision.scoring import evaluate_models


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The result of `train`."""

    name: str
    path: str
    architecture: str
    init: str  # `scratch`, or the model whose weights it started from
    teacher: str | None
    manifest: int | None
    labeled: int
    pseudo_labeled: int  # distinct images
    recipe: dict[str, object]  # every setting, named as `train` takes it
    device: str
    ranks: int
    loss: float | None  # None for a head on frozen features, which takes no steps
    val_accuracy: float | None
    promoted: bool  # whether it is now the default model
    seconds: float  # of the step loop
    waited: float  # of those seconds, for data
    notes: list[str]


@dataclass
class Fit:
    """A training under way."""

    job: TrainJob
    trainer: Trainer
    logger: MetricsLogger
    failed: set[Failure] = field(default_factory=set)

    def classifier(self, name: str = "") -> Classifier:
        """Return the moving average as it is now."""
        return replace(self.job.start, name=name, network=self.trainer.ema.on_cpu())


Relabel = Callable[[Fit, int], Manifest]  # gives the manifest for a segment of the training, by its index


def train(options: TrainOptions) -> Trained:
    """Train one model, save it, and score it on val."""
    with open_context(train, options) as ctx:
        store = ctx.store
        ctx.on_rank0(lambda: find_near_copies(store, ctx.reporter))
        command = options.non_default()
        manifest = None
        if (path := options.manifest) is not None:  # it may be on rank 0's machine alone
            manifest = ctx.ranks.run_on_rank0(lambda: manifests.identify(store, path))
            command["manifest"] = ctx.ranks.run_on_rank0(lambda: fs.resolve(path))
        source = store.iteration(manifest.iteration) if manifest else None
        teacher = source and (lineage.teacher_of(store, source) or store.promoted_model())
        role = "student" if manifest else "teacher"

        if options.frozen:
            model = _fit_head(ctx, options, manifest, role)
            counts = model.recipe["labeled_images"], model.recipe["pool_images"]
            waited = 0.0
        else:
            job = prepare(ctx, options, manifest, command)
            check_name(store, options.name, job.key)
            model, waited = fit_and_save(ctx, job, role)
            counts = job.stats.labeled, job.stats.pseudo_labeled
        baseline = teacher.name if teacher and teacher.name != model.name else None
        model, _ = ctx.on_rank0(lambda: score_and_promote(ctx, model, baseline, eligible=True))
        ctx.on_rank0(lambda: model_files.release_name(store, model.name))

    curves = store.catalog.find(Metrics, model.job + model.digest)
    return Trained(
        name=model.name,
        path=store.model_folder(model.name),
        architecture=model.architecture,
        init=model.origin if model.pretrained else "scratch",
        teacher=source.teacher if source else None,
        manifest=manifest.number if manifest else None,
        labeled=counts[0],
        pseudo_labeled=counts[1],
        recipe=model.recipe,
        device=str(ctx.device),
        ranks=ctx.ranks.size,
        loss=[value for _, metric, value in curves.points if metric == "loss"][-1] if curves else None,
        val_accuracy=model.val_accuracy,
        promoted=model.promoted,
        seconds=model.seconds,
        waited=waited,
        notes=ctx.reporter.notes,
    )


def _fit_head(ctx: Context, options: TrainOptions, manifest: Manifest | None, role: str) -> Model:
    """Fit a head on `--model`'s features, or else on those that the store has, or else on the default backbone's."""
    store = ctx.store
    if manifest:
        ids = tables.ids(manifests.open_manifest(store, manifest))
        ctx.on_rank0(lambda: require_trainable(store, manifest, ids, ctx.reporter))
    embedded = [] if options.model or options.img_size else embedded_backbones(store)
    backbones = embedded or [load_backbone(store, options.model, ctx.device, options.img_size)]
    job = HeadJob(backbones=backbones, manifest=manifest)
    check_name(store, options.name, job.key(Images(store)))
    return train_head(ctx.labeller(), job, role, options.name)


def fit_and_save(
    ctx: Context, job: TrainJob, role: str, segment_ends: Sequence[int] = (), relabel: Relabel | None = None
) -> tuple[Model, float]:
    """Train and store a model, unless this job did so before it was stopped. Also return its seconds of data wait.

    `role` is the stem of its name: teacher, student, control, or pretrained for one that is only a starting point.
    The model is saved before it is scored, so that nothing which goes wrong there can lose it.
    """
    model = ctx.on_rank0(lambda: model_files.saved_by_job(ctx.store, job.key))
    waited = 0.0
    if model is None:
        announce(ctx, job, role.replace("pretrained", "student"))
        state = fit(ctx, job, segment_ends or [job.config.steps], relabel)
        waited = state.logger.history.seconds_waited
        with DeferredSignals():  # or Ctrl-C during calibration would lose the steps since the last checkpoint
            model = ctx.on_rank0(lambda: _save(ctx, state, role))
    ctx.on_rank0(job.checkpoint.discard)
    return model, waited


def fit(ctx: Context, job: TrainJob, segment_ends: Sequence[int], relabel: Relabel | None) -> Fit:
    """Take every step. Each segment of the steps after the first learns from a new manifest, which `relabel` makes."""
    try:
        with seeded(ctx.device, job.config.seed):
            loader = job.loader(ctx, job.manifest)
            state = _start(ctx, job, loader)
            for segment, end in enumerate(segment_ends):
                if end <= state.trainer.step:
                    continue
                manifest = job.manifest
                if segment and relabel:
                    manifest = relabel(state, segment)
                    loader = job.loader(ctx, manifest)
                _note_manifest(ctx, state, manifest, end)
                _train_segment(ctx, state, loader, end)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise NslabelsError(
            f"{ctx.device} ran out of memory in training. Lower --batch-size from {job.config.batch_size:,} or "
            f"--img-size from {job.config.img_size}, choose a smaller --model, or share each batch with --devices."
        ) from None
    state.logger.close()
    return state


def _start(ctx: Context, job: TrainJob, loader: TrainLoader) -> Fit:
    """Set up the trainer, from the checkpoint if there is one."""
    if not job.resumed and job.spec.pretrained and not job.has_trained_head:
        wanted = min(job.stats.labeled + job.stats.pseudo_labeled, max(512, 10 * len(job.start.classes)))
        batches = loader.batches(range(math.ceil(wanted / job.config.batch_size)), SINGLE_RANK)
        imprint_head(job.start, batches, ctx.device)
    trainer = Trainer(job.start, job.config, ctx.device, ctx.ranks, ctx.reporter)
    history = History(**job.resumed["history"]) if job.resumed else History()
    logger = MetricsLogger(history, job.config, ctx.ranks, ctx.reporter)
    if job.resumed:
        trainer.load_state_dict(job.resumed)
        history.losses = [loss.to(ctx.device) for loss in history.losses]
        logger.log_step(trainer.step, job.resumed["loss"].to(ctx.device))
        ctx.reporter.note(f"Resuming after step {trainer.step:,} of {job.config.steps:,}.")
    ctx.ranks.run_on_rank0(job.images.pin)
    return Fit(job, trainer, logger)


def _note_manifest(ctx: Context, state: Fit, manifest: Manifest | None, end: int) -> None:
    history = state.logger.history
    if manifest and ctx.run and history.segment_end != end:  # else it was noted before the training was stopped
        state.logger.log(state.trainer.step, "selected", manifest.images)
    if manifest and manifest.number not in history.manifests:
        history.manifests.append(manifest.number)
    history.segment_end = end


def _train_segment(ctx: Context, state: Fit, loader: TrainLoader, end: int) -> None:
    """Take the steps up to `end`. Ctrl-C and SIGTERM take effect once a checkpoint has been written."""
    trainer = state.trainer
    history = state.logger.history
    state.logger.report(trainer.step)
    started = time.perf_counter() - history.seconds
    with closing(loader.batches(range(trainer.step, end), ctx.ranks)) as batches, DeferredSignals() as stop:
        for batch in batches:
            loss = trainer.train_step(batch, last=trainer.step + 1 == end)
            history.seconds = time.perf_counter() - started
            finished = trainer.step == state.job.config.steps
            if ctx.ranks.is_rank0 and (stop.asked or (state.job.checkpoint.due and not finished)):
                _save_checkpoint(state, loss)
                if stop.asked:
                    stop.obey()
            state.logger.log_step(trainer.step, loss)
            if not math.isfinite(history.loss):
                raise _diverged(state)
    _require_finite(state, trainer.ema.network.state_dict().values())
    history.seconds_waited += loader.seconds_waited
    state.failed.update(*ctx.ranks.all_gather(lambda: loader.failed))


def _save_checkpoint(state: Fit, loss: torch.Tensor) -> None:
    job = state.job
    _require_finite(state, [loss, *state.trainer.network.state_dict().values()])
    progress = {
        "inputs": job.inputs,
        "images_version": job.images.version,
        "history": vars(state.logger.history),
        "loss": loss,
    }
    length = {"steps": job.config.steps, "batch_size": job.config.batch_size}
    job.checkpoint.save(state.trainer.state_dict() | progress | length, models.model_files(state.classifier()))


def _require_finite(state: Fit, tensors: Iterable[torch.Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise _diverged(state)


def _diverged(state: Fit) -> NslabelsError:
    good = state.job.checkpoint
    kept = f" The last good weights, of step {good.step:,}, are kept: --init {good.folder}" if good.step else ""
    return NslabelsError(
        f"Training diverged to NaN or infinity by step {state.trainer.step:,}, and no model was saved. "
        f"Lower --lr from {state.job.config.lr:g}, or try --precision fp32.{kept}"
    )


def _save(ctx: Context, state: Fit, role: str) -> Model:
    """Store the model, not yet promoted. Its name stays claimed by the job until it is released."""
    store = ctx.store
    job = state.job
    history = state.logger.history
    if state.failed:
        failures.update(store, state.failed)
        ctx.reporter.note(failures.describe(state.failed))
    classifier = state.classifier()
    calibrated = calibrate(ctx, job, classifier) if job.config.calibrate else None
    record = replace(
        new_record(store, classifier, job.spec.name, job.images.version, pretrained=job.spec.pretrained),
        manifests=history.manifests,
        recipe=job.config.recipe() | {"calibrated_on": calibrated},
        seconds=history.seconds,
        run=ctx.run,
        job=job.key,
    )
    store.catalog.put(lambda: Metrics(job=job.key, digest=record.digest, points=history.points))
    return model_files.save(store, record, models.model_files(classifier), job.config.name, role)


def score_and_promote(
    ctx: Context, model: Model, baseline: str | None, *, eligible: bool
) -> tuple[Model, Comparison | None]:
    """Record a model's accuracy on val. If it is `eligible`, it is the new default model unless `baseline` beats it."""
    names = [model.name, baseline] if baseline else [model.name]
    found = evaluate_models(ctx.store, names, "val", ctx.device, ctx.precision, ctx.reporter)
    accuracy = found.scores[0].accuracy if found else None
    pair = compare(baseline, found.correct[1], model.name, found.correct[0]) if found and baseline else None
    worse = pair is not None and pair.verdict == "worse"
    if ctx.run and accuracy is not None:
        ctx.reporter.note(f"{model.name} has {accuracy:.1%} on val.")
    if pair and worse:
        ctx.reporter.note(
            f"{model.name} is worse than {baseline} on val, by {-100 * pair.difference:.1f} points, so it does not "
            f"become the next teacher. To use it all the same, pass --teacher {model.name}."
        )
    elif pair and pair.difference < 0 and not ctx.run:
        ctx.reporter.note(
            f"{model.name} is {-100 * pair.difference:.1f} points below {baseline} on val, which may be chance. "
            f"To keep that one, pass --teacher {baseline} to `infer`."
        )
    return ctx.store.catalog.put(lambda: replace(model, val_accuracy=accuracy, promoted=eligible and not worse)), pair
