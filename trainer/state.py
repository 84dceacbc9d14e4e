"""A run's record in the store: starting or resuming it, and the stages that it has finished."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from nslabels.errors import require
from nslabels.options.base import as_tuple
from nslabels.options.training import LEARNING, NOISE, RunOptions, TrainOptions
from nslabels.progress import Reporter
from nslabels.selection.query import check_expressions
from nslabels.sources.holdout import hold_out
from nslabels.sources.lazy import read_unread
from nslabels.sources.near_copies import find_near_copies
from nslabels.store import Store, lineage, model_files
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.records import Grouping, Iteration, Manifest, Model, Run
from nslabels.trainer.config import copy_options, names_in
from nslabels.trainer.job import Context, TrainJob, prepare
from nslabels.trainer.teacher import TeacherChoice
from nslabels.trainer.train import Relabel, fit_and_save, score_and_promote
from nslabels.vision import models
from nslabels.vision.frozen import HeadJob, train_head
from nslabels.vision.zero_shot import check_class_names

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

    @property
    def first_teacher(self) -> TeacherChoice:
        return TeacherChoice(**self.record.plan["first teacher"])

    def options_for(self, *groups: str) -> TrainOptions:
        """Return the run's options for every model, and those of `groups`, as options of `train`."""
        names = [name for name in names_in(LEARNING, NOISE, *groups) if name != "ratio"]  # which is for each round
        return copy_options(self.options, [*names, "precision", "compile"])

    def finished(self, stage: str) -> Model | None:
        """Return the model of a stage that has ended."""
        if stage not in self.record.stages:
            return None
        name = self.record.stages[stage]["model"]
        self.ctx.on_rank0(lambda: model_files.release_name(self.ctx.store, name))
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
        saved, _ = fit_and_save(self.ctx, job, role, segment_ends, relabel)
        self.seconds[role.replace("pretrained", "student")] += saved.seconds
        return self._finish(stage, role, saved, baseline)

    def fit_head(self, stage: str, role: str, job: HeadJob, baseline: str | None = None) -> Model:
        """Do a stage that fits a head on frozen features, unless it has ended."""
        if model := self.finished(stage):
            return model
        started = time.monotonic()
        saved = train_head(self.ctx.labeller(), replace(job, run=self.record.number), role)
        self.seconds["teacher" if role == "teacher" else "control"] += time.monotonic() - started
        return self._finish(stage, role, saved, baseline)

    def train_on_labels(self, stage: str, role: str, options: TrainOptions, baseline: str | None = None) -> Model:
        """Do a stage that has no pseudo-labels, unless it has ended."""
        return self.finished(stage) or self.train(stage, role, self.prepare(stage, options), baseline)

    def _finish(self, stage: str, role: str, saved: Model, baseline: str | None) -> Model:
        eligible = role in ("teacher", "student")
        model, pair = self.ctx.on_rank0(lambda: score_and_promote(self.ctx, saved, baseline, eligible=eligible))
        self.update(stages=self.record.stages | {stage: {"model": model.name, "gain": pair and pair.difference}})
        return self.finished(stage) or model

    def gain(self, model: Model) -> float | None:
        """Return how far a stage's model is above its baseline on val."""
        gains: dict[str, float | None] = {ended["model"]: ended["gain"] for ended in self.record.stages.values()}
        return gains[model.name]

    def update(self, **changes: Any) -> None:
        self.record = self.ctx.on_rank0(lambda: self.ctx.store.catalog.put(lambda: replace(self.record, **changes)))


def name_claim(run: int) -> str:
    """Return the job under which a run claims the `--name` of its best model."""
    return f"run {run}"


def find_stopped(store: Store, options: RunOptions) -> Run | None:
    """Return the unfinished run that has these options, if there is one."""
    alike = [run for run in store.catalog.all(Run) if run.options == _identity(options)]
    return alike[-1] if alike and not alike[-1].verdict and not options.restart else None


def check_run(store: Store, options: RunOptions, teacher: TeacherChoice) -> None:
    """Refuse now whatever would make the run fail later."""
    images = Images(store)
    labeled = images.class_counts()
    require(images.has("selectable"), "The store has no pool to learn from. Add one with `nslabels add FOLDER`.")
    require(labeled or not options.two_stage, "--two-stage needs labelled images.")
    require(labeled or not options.finetune_size, "--finetune-size needs labelled images.")
    for name in filter(None, [options.model, *as_tuple(options.student)]):
        models.resolve(store, name)
    check_expressions(store, options.where, options.weight)
    if teacher.stored:
        hint = "Name another --teacher, or leave it out to make a new one."
        images.require_classes(models.load(store, teacher.stored).classes, f"The teacher {teacher.stored}", hint)
    if teacher.prompts and not options.dry_run:
        check_class_names(store, teacher.backbones[0], teacher.prompts, Reporter(options.progress))


def begin(store: Store, options: RunOptions, teacher: TeacherChoice, reporter: Reporter) -> Run:
    """Record a new run."""
    catalog = store.catalog
    read_unread(store, None, reporter)
    find_near_copies(store, reporter)
    # A model that exists has learnt from every label, so none of those could score it.
    starts_trained = teacher.stored or {options.model, options.init} & lineage.trained_here(store)
    _ensure_val(store, reporter, may_hold_out=not starts_trained)
    store.upgrade()
    run = Run(
        number=0,
        options=_identity(options),
        after_iteration=catalog.next_number(Iteration) - 1,
        teacher=teacher.stored,
        plan={"first teacher": asdict(teacher)},
    )
    return catalog.put(lambda: replace(run, number=catalog.next_number(Run)))


def _identity(options: RunOptions) -> dict[str, Any]:
    """Return what the user gave, as the record keeps it."""
    stored: dict[str, Any] = json.loads(json.dumps(options.non_default(), default=str))
    return stored


def _ensure_val(store: Store, reporter: Reporter, *, may_hold_out: bool) -> None:
    """If there is no val split, hold one out of the labelled images, provided that there are plenty."""
    images = Images(store)
    labeled = images.class_counts()
    if images.has("split = 'val'"):
        return
    if not may_hold_out or not labeled or labeled.total() < _ENOUGH_TO_HOLD_OUT * len(labeled):
        reporter.note(
            "There are no val images, so nothing is checked during this run, and it picks its best model by what "
            "usually wins. Add some with `nslabels add FOLDER --as val`."
        )
        return
    fraction = max(0.1, _MIN_HELD_OUT * len(labeled) / labeled.total())
    group = next((each.column for each in store.catalog.all(Grouping) if each.column in images.schema.names), None)
    count = hold_out(store, images.ids(TRAINABLE), fraction, group, 0, reporter)
    reporter.note(f"There were no val images, so {count:,} labelled ones are held out as val from now on.")
