"""How long each of a run's models trains, and how often the pool is relabelled, with or without `--minutes`."""

import math
import time
from dataclasses import replace

import numpy as np

from nslabels.options.training import TrainOptions
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.records import Manifest
from nslabels.trainer.control import students_without_control
from nslabels.trainer.job import Context, TrainJob
from nslabels.trainer.loop import Trainer
from nslabels.trainer.state import RunState
from nslabels.vision.device import seeded

FINE_TUNE_SHARE = 0.2  # a fine-tune's steps, against those of the training before it
_TEACHER_SHARE = 0.12  # of `--minutes`
_RELABELLING_SHARE = 0.2  # of a round's part of `--minutes`
_MIN_STEPS = 10
_MAX_RELABELS = 100
_MIN_STEPS_BETWEEN_RELABELS = {"cpu": 50, "mps": 100, "cuda": 200}


def fit_teacher_to_minutes(run: RunState, options: TrainOptions) -> TrainOptions:
    """Return the teacher's options, with fewer steps if the default ones would take too much of `--minutes`."""
    if run.options.minutes and "teacher" not in run.record.plan:
        trial = run.prepare("trial", options)
        affordable = _TEACHER_SHARE * 60 * run.options.minutes / seconds_per_step(run.ctx, trial)
        run.update(plan=run.record.plan | {"teacher": {"steps": max(1, min(trial.config.steps, int(affordable)))}})
    return replace(options, steps=run.record.plan.get("teacher", {}).get("steps"))


def fit_student_to_minutes(
    run: RunState,
    stage: str,
    options: TrainOptions,
    manifest: Manifest,
    rounds_left: int,
    labelling_seconds: float,
    relabels: int | None,
) -> TrainOptions:
    """Return a student's options, with the steps that fit its round's part of `--minutes`, if that was given.

    What depends on the clock is decided once and recorded, so that a resumed run and every rank have the same plan.
    """
    if run.options.minutes and stage not in run.record.plan:
        trial = run.prepare("trial", options, manifest, Images(run.ctx.store).table.count_rows("selectable"))
        run.update(plan=run.record.plan | {stage: _plan_round(run, trial, rounds_left, labelling_seconds, relabels)})
    return replace(options, steps=run.record.plan.get(stage, {}).get("steps", options.steps))


def segment_ends(run: RunState, stage: str, job: TrainJob, relabels: int | None) -> list[int]:
    """Return the steps at which each of a student's manifests gives way to the next."""
    steps = job.config.steps
    # A pass in training costs three in inference, so one relabelling a pass keeps them under a quarter of the work.
    passes = steps * job.config.batch_size / job.images.table.count_rows(TO_LABEL)
    planned = run.record.plan.get(stage, {}).get("relabels")
    count = relabels or planned or _relabels(run, steps, affordable=passes - 1)
    return sorted({math.ceil(steps * segment / count) for segment in range(1, count + 1)})


def seconds_per_step(ctx: Context, job: TrainJob) -> float:
    """Time a few steps. They change the job's network, so the job is of no further use."""
    warm_up, timed = (2, 4) if ctx.device.type == "cpu" else (10, 40)
    with seeded(ctx.device, 0):
        trainer = Trainer(job.start, job.config, ctx.device, ctx.ranks, ctx.reporter)
        times = []
        for batch in job.loader(ctx, job.manifest).batches(range(warm_up + timed), ctx.ranks):
            trainer.train_step(batch, last=False).item()  # which waits for a GPU
            times.append(time.perf_counter())
    return max(ctx.ranks.all_gather(lambda: float(np.median(np.diff(times[warm_up - 1 :])))))


def _relabels(run: RunState, steps: int, affordable: float) -> int:
    useful = steps / _MIN_STEPS_BETWEEN_RELABELS[run.ctx.device.type]
    return int(np.clip(min(affordable, useful), 1, _MAX_RELABELS))


def _plan_round(
    run: RunState, trial: TrainJob, rounds_left: int, labelling_seconds: float, relabels: int | None
) -> dict[str, int]:
    """Return the steps and relabellings that fit in a round's part of the time that is left."""
    options = run.options
    images = trial.images
    step = seconds_per_step(run.ctx, trial)
    to_label = images.table.count_rows(TO_LABEL)
    # The teacher's pass may have been stored already. Labelling an image costs at least a quarter of training on it.
    labelling = max(labelling_seconds, step / trial.config.batch_size / 4 * to_label)
    scoring = 4 * labelling / to_label * images.table.count_rows("split IN ('val', 'test')")  # of up to four models
    left = 60 * (options.minutes or 0) - run.elapsed - scoring

    # From here on `step` is what each of the student's steps costs in all: the control and fine-tunes scale with them.
    if options.control and images.class_counts():
        if trial.spec.pretrained:  # the control has to catch up with the students that this one continues
            earlier, _ = students_without_control(run.ctx.store, trial.spec.record)
            left -= step * sum(model.recipe["steps"] for model in earlier)
        step *= 2
    if options.two_stage:
        step *= 1 + FINE_TUNE_SHARE
    if options.finetune_size:
        step *= 1 + FINE_TUNE_SHARE * (options.finetune_size / trial.config.img_size) ** 2

    seconds = left / rounds_left
    relabels = relabels or _relabels(run, int(seconds / step), _RELABELLING_SHARE * seconds / labelling)
    steps = int((seconds - relabels * labelling) / step)
    if steps < _MIN_STEPS:
        run.ctx.reporter.note(f"--minutes {options.minutes:g} is too short for this data, so the run takes longer.")
    return {"steps": max(_MIN_STEPS, steps), "relabels": relabels}
