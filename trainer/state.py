"""A run's record in the store: starting or resuming it, and the stages that it has finished."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nslabels.errors import require
from nslabels.options.base import as_tuple
from nslabels.options.training import LEARNING, NOISE, RunOptions, TrainOptions
from nslabels.progress import Reporter
from nslabels.selection.query import check_expressions
from nslabels.sources.holdout import hold_out
from nslabels.sources.lazy import read_unread
from nslabels.sources.near_copies import find_near_copies
from nslabels.store import Store, model_files
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.records import Grouping, Iteration, Manifest, Model, Run
from nslabels.trainer.config import copy_options, names_in
from nslabels.trainer.job import Context, TrainJob, prepare
from nslabels.trainer.model import check_name
from nslabels.trainer.train import Relabel, fit_and_save, score_and_promote
from nslabels.vision import models

_ENOUGH_TO_HOLD_OUT = 50  # labelled images a class
_MIN_HELD_OUT = 10  # images a class


class RunState:
    """A run under way. Each stage ends in a stored model, and a resumed run skips the stages that have ended."""

    def __init__(self, ctx: Context, options: RunOptions, record: Run, started: float) -> None:
        self.ctx = ctx
        self.options = options
        self.record = record
        self.seconds: dict[str, float] = defaultdict(float)  # by what they were spent on
        self._started = started

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def options_for(self, *groups: str) -> TrainOptions:
        """Return the run's options for every model, and those of `groups`, as options of `train`."""
        names = [name for name in names_in(LEARNING, NOISE, *groups) if name != "ratio"]  # which is for each round
        return copy_options(self.options, [*names, "precision", "compile"])

    def finished(self, stage: str) -> Model | None:
        """Return the model of a stage that has ended."""
        if stage not in self.record.stages:
            return None
        name = self.record.stages[stage]["model"]
        self.ctx.on_rank0(lambda: model_files.release(self.ctx.store, name))
        return self.ctx.store.catalog.get(Model, name)

    def prepare(
        self, stage: str, options: TrainOptions, manifest: Manifest | None = None, pool: int | None = None
    ) -> TrainJob:
        """Set up a stage's training, with a checkpoint and a TensorBoard folder of its own."""
        board = self.options.tensorboard
        board = board and os.path.join(board, f"run {self.record.number} {stage}".replace(" ", "-"))
        options = replace(options, tensorboard=board)
        return prepare(self.ctx, options, manifest, ["run", self.record.number, stage], pool)

    def train(
        self,
        stage: str,
        role: str,
        job: TrainJob,
        baseline: str | None = None,
        segment_ends: Sequence[int] = (),
        relabel: Relabel | None = None,
    ) -> Model:
        """Train, save and score a stage's model. Teachers are promoted, and students unless `baseline` beats them."""
        ctx = self.ctx
        saved, _ = fit_and_save(ctx, job, role, segment_ends, relabel)
        self.seconds[role.replace("pretrained", "student")] += saved.seconds
        eligible = role in ("teacher", "student")
        model, pair = ctx.on_rank0(lambda: score_and_promote(ctx, saved, baseline, eligible=eligible))
        self.update(stages=self.record.stages | {stage: {"model": model.name, "gain": pair and pair.difference}})
        return self.finished(stage) or model

    def train_on_labels(self, stage: str, role: str, options: TrainOptions, baseline: str | None = None) -> Model:
        """Do a stage that has no pseudo-labels, unless it has ended."""
        return self.finished(stage) or self.train(stage, role, self.prepare(stage, options), baseline)

    def gain(self, model: Model) -> float | None:
        """Return how far a stage's model is above its baseline on val."""
        gains: dict[str, float | None] = {ended["model"]: ended["gain"] for ended in self.record.stages.values()}
        return gains[model.name]

    def update(self, **changes: Any) -> None:
        self.record = self.ctx.on_rank0(lambda: self.ctx.store.catalog.put(lambda: replace(self.record, **changes)))


def name_claim(run: int) -> str:
    """Return the job under which a run claims the `--name` of its best model."""
    return f"run {run}"


def begin(store: Store, options: RunOptions, reporter: Reporter) -> Run:
    """Return the unfinished run that has these options. If there is none, check all that one needs and record it."""
    catalog = store.catalog
    identity = json.loads(json.dumps(options.non_default()))
    alike = [run for run in catalog.all(Run) if run.options == identity]
    stopped = alike[-1] if alike and not alike[-1].verdict and not options.restart else None
    if options.name is not None:
        check_name(store, options.name, name_claim(stopped.number if stopped else 0))
    if stopped:
        reporter.note(f"Resuming run {stopped.number}. To start afresh, pass --restart.")
        return stopped

    teacher = _given_teacher(store, options)
    _check(store, options, teacher)
    read_unread(store, None, reporter)
    find_near_copies(store, reporter)
    _ensure_val(store, reporter, may_hold_out=teacher is None)  # a teacher that exists has learnt from every label
    store.upgrade()
    run = Run(number=0, options=identity, after_iteration=catalog.next_number(Iteration) - 1, teacher=teacher)
    return catalog.put(lambda: replace(run, number=catalog.next_number(Run)))


def _given_teacher(store: Store, options: RunOptions) -> str | None:
    """Return the first teacher, or None if the run is to train one."""
    if options.teacher:
        return models.resolve(store, options.teacher).name
    promoted = store.promoted_model()
    return promoted.name if promoted and not options.model and not options.init else None


def _check(store: Store, options: RunOptions, teacher: str | None) -> None:
    images = Images(store)
    labeled = images.class_counts()
    require(images.has("selectable"), "The store has no pool to learn from. Add one with `nslabels add FOLDER`.")
    require(
        teacher or len(labeled) > 1,
        "A run needs labelled images of two classes or more, or a pretrained --teacher. "
        "Add them with `nslabels add FOLDER --as labeled`.",
    )
    require(labeled or not options.two_stage, "--two-stage needs labelled images.")
    require(labeled or not options.finetune_size, "--finetune-size needs labelled images.")
    for name in filter(None, [options.model, *as_tuple(options.student)]):
        models.resolve(store, name)
    check_expressions(store, options.where, options.weight)
    if teacher:
        hint = "Name another --teacher, or train a new one with --model."
        images.require_classes(models.load(store, teacher).classes, f"The teacher {teacher}", hint)


def _ensure_val(store: Store, reporter: Reporter, *, may_hold_out: bool) -> None:
    """If there is no val split, hold one out of the labelled images, provided that there are plenty."""
    images = Images(store)
    labeled = images.class_counts()
    if images.has("split = 'val'"):
        return
    if not may_hold_out or labeled.total() < _ENOUGH_TO_HOLD_OUT * len(labeled):
        reporter.note(
            "There are no val images, so nothing is checked during this run: a student that is worse would still "
            "become the next teacher. Add some with `nslabels add FOLDER --as val`."
        )
        return
    fraction = max(0.1, _MIN_HELD_OUT * len(labeled) / labeled.total())
    group = next((each.column for each in store.catalog.all(Grouping) if each.column in images.schema.names), None)
    count = hold_out(store, images.ids(TRAINABLE), fraction, group, 0, reporter)
    reporter.note(f"There were no val images, so {count:,} labelled ones are held out as val from now on.")
