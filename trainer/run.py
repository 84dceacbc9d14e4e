"""`run`: Noisy Student training. A teacher labels the pool, and a noised student becomes the next teacher."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from nslabels.errors import NslabelsError
from nslabels.notebook import NotebookDisplay
from nslabels.options.base import as_tuple
from nslabels.options.training import PSEUDO_LABELS, SCHEDULE, START, RunOptions, TrainOptions
from nslabels.selection.filters import NothingSelected
from nslabels.stats import Comparison, Verdict, VerdictWord, judge
from nslabels.store import lineage, model_files
from nslabels.store.images import KNOWN, TO_LABEL, Images
from nslabels.store.records import Model, now
from nslabels.trainer import budget
from nslabels.trainer.config import with_defaults
from nslabels.trainer.control import control_options, same_start_as
from nslabels.trainer.job import Context, open_context
from nslabels.trainer.relabel import Relabeller
from nslabels.trainer.state import RunState, begin, name_claim
from nslabels.vision import models
from nslabels.vision.cache import ImageCaches
from nslabels.vision.scoring import Score, evaluate_models

MIN_GAIN = 0.002  # on val, for another round to be tried
_PAPER = RunOptions(
    relabels=1, warm=False, where="conf > 0.3", balance=130_000, align="none", temperature=1, in_domain=False
)
_ONLY_MANIFEST = 0.7  # how far through the run a lone manifest counts as, since there is no later chance to trust more

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Outcome(NotebookDisplay):
    """The result of `run`."""

    run: int
    verdict: VerdictWord  # on the student, against the teacher and the control
    best: str  # the student, unless val says that it is worse than the teacher
    path: str | None  # None for a teacher from outside the store
    teacher: str
    student: str
    control: str | None  # the student's architecture and steps, on the labelled images alone
    split: str | None  # that the verdict is on
    images: int
    models: list[Score]  # the teacher, the student and the control
    comparisons: list[Comparison]  # the student against the other two
    iterations: list[int]  # that this run wrote
    seconds: dict[str, float]  # teacher, student, relabelling, control and total
    notes: list[str]


class RunModels(NamedTuple):
    """The models that a run's verdict compares."""

    teacher: str
    student: Model  # the last that was promoted, or else the first
    control: str | None


def run(options: RunOptions) -> Outcome:
    """Self-train, judge the result, and leave the best model as the default one, with its labels as the newest."""
    started = time.monotonic()
    with open_context(run, options) as ctx:
        store = ctx.store
        record = ctx.on_rank0(lambda: begin(store, options, ctx.reporter))
        ctx = replace(ctx, run=record.number, caches=ImageCaches(Images(store).ids(f"{TO_LABEL} OR ({KNOWN})")))
        state = RunState(ctx, with_defaults(options, _PAPER) if options.paper else options, record, started)
        teacher, student, control = self_train(state)

        verdict, scores = ctx.on_rank0(lambda: _judge(ctx, teacher, student.name, control))
        best = student.name if student.promoted else teacher
        if (name := options.name) is not None:
            best = ctx.on_rank0(lambda: _save_as(ctx, best, name))
        # `query` and `sql` read the newest iteration, which must not be a half-trained or a rejected student's.
        Relabeller(state, 1).label(models.load(store, best), newest=True)
        state.update(student=student.name, control=control, best=best, verdict=verdict.word)

    seconds = {part: state.seconds[part] for part in ("teacher", "student", "relabelling", "control")}
    return Outcome(
        run=record.number,
        verdict=verdict.word,
        best=best,
        path=store.model_folder(best) if store.catalog.find(Model, best) else None,
        teacher=teacher,
        student=student.name,
        control=control,
        split=verdict.split,
        images=verdict.images,
        models=scores,
        comparisons=verdict.comparisons,
        iterations=[each.number for each in store.complete_iterations() if each.number > record.after_iteration],
        seconds=seconds | {"total": state.elapsed},
        notes=ctx.reporter.notes,
    )


def self_train(run: RunState) -> RunModels:
    """Train a teacher, then students that each learn from the one before, and then the last student's control."""
    first_teacher = teacher = run.record.teacher or _train_teacher(run)
    warm = _is_warm(run, first_teacher)
    rounds = _count_rounds(run, warm=warm)
    relabeller = Relabeller(run, rounds)
    students: list[Model] = []

    for number in range(1, rounds + 1):
        options = _student_options(run, number, teacher if warm else None, first_teacher)
        try:
            student = _train_round(run, relabeller, teacher, options, number, rounds)
        except NothingSelected:
            if not students:
                raise
            run.ctx.reporter.note(f"None of {teacher}'s labels passes, so the run stops before round {number}.")
            break
        if student.promoted or not students:
            students.append(student)
        if not student.promoted or not _is_gaining(run, student, number, rounds):
            break
        teacher = student.name

    student = _fine_tune_larger(run, students[-1])
    return RunModels(first_teacher, student, _train_control(run, students[-1], tuned=student is not students[-1]))


def _train_round(
    run: RunState, relabeller: Relabeller, teacher: str, options: TrainOptions, number: int, rounds: int
) -> Model:
    """Label the pool with the teacher, select from it, and train a student, which relabels the pool as it learns."""
    stage = f"round {number}"
    two_stage = run.options.two_stage
    student = run.finished(stage)
    if student is None:
        before = run.seconds["relabelling"]
        iteration = relabeller.label(models.load(run.ctx.store, teacher), distances=number == 1)
        labelling_seconds = run.seconds["relabelling"] - before
        manifest = relabeller.select(iteration, number, _ONLY_MANIFEST if rounds == run.options.relabels == 1 else 0)

        options = budget.fit_student_to_minutes(run, stage, options, manifest, rounds - number + 1, labelling_seconds)
        job = run.prepare(stage, options, manifest, Images(run.ctx.store).table.count_rows("selectable"))
        ends = budget.segment_ends(run, stage, job)
        if rounds == len(ends) == 1:
            job = replace(job, manifest=relabeller.select(iteration, number, _ONLY_MANIFEST), pseudo_labeled=None)
        run.ctx.reporter.note(f"Round {number} of {rounds}. Labellings of the pool: {len(ends):,}.")
        relabel = partial(relabeller.relabel, number, ends)
        student = run.train(
            stage, "pretrained" if two_stage else "student", job, None if two_stage else teacher, ends, relabel
        )
    if two_stage:
        return run.train_on_labels(f"{stage} tuned", "student", _fine_tune_options(run, student), teacher)
    return student


def _train_teacher(run: RunState) -> str:
    options = budget.fit_teacher_to_minutes(run, run.options_for(START))
    teacher = run.train_on_labels("teacher", "teacher", options)
    run.update(teacher=teacher.name)
    return teacher.name


def _train_control(run: RunState, student: Model, *, tuned: bool) -> str | None:
    """Train the student's control, and if the student was `tuned` at a larger size, do the same to it."""
    if not run.options.control or not Images(run.ctx.store).class_counts():
        return None
    control = run.train_on_labels("control", "control", control_options(run.ctx.store, student, run.options_for()))
    if tuned:
        options = _fine_tune_options(run, control, run.options.finetune_size)
        control = run.train_on_labels("control larger", "control", options)
    return control.name


def _fine_tune_larger(run: RunState, student: Model) -> Model:
    """Return the student fine-tuned at `--finetune-size` (FixRes), unless that is not asked for or makes it worse."""
    size = run.options.finetune_size
    if not size or not student.promoted:
        return student
    tuned = run.train_on_labels("larger", "student", _fine_tune_options(run, student, size), student.name)
    return tuned if tuned.promoted else student


def _fine_tune_options(run: RunState, model: Model, size: int | None = None) -> TrainOptions:
    """Return the options of a short fine-tune on the labelled images. At a new size, early layers stay fixed."""
    steps = max(1, int(budget.FINE_TUNE_SHARE * model.recipe["steps"]))
    options = replace(run.options_for(), init=model.name, steps=steps, lr=model.recipe["lr"] / 10, compile=False)
    return replace(options, img_size=size, freeze=0.3, ops=0, cutout=0, min_crop=1) if size else options


def _student_options(run: RunState, number: int, continued: str | None, first_teacher: str) -> TrainOptions:
    """Return a round's options. Its student continues a model, or else starts where the first teacher started."""
    options = run.options_for(SCHEDULE, PSEUDO_LABELS)
    options = replace(
        options,
        seed=options.seed + number,
        temperature=options.temperature or 0.5,
        pseudo_only=options.pseudo_only or run.options.two_stage,
        ratio=_of_round(as_tuple(run.options.ratio), number),
    )
    if architecture := _of_round(as_tuple(run.options.student), number):
        return replace(options, model=architecture)
    if continued:
        return replace(options, init=continued)
    root = _root(run, first_teacher)
    return with_defaults(options, same_start_as(root)) if root else replace(options, model=first_teacher)


def _of_round(values: tuple[Value, ...], number: int) -> Value | None:
    """Return a round's value of an option that has one for each round. The last serves the rounds after it."""
    return values[min(number, len(values)) - 1] if values else None


def _root(run: RunState, teacher: str) -> Model | None:
    """Return the first stored model in the line of weights that led to `teacher`."""
    store = run.ctx.store
    return next(reversed(lineage.parents(store, store.catalog.find(Model, teacher))), None)


def _is_warm(run: RunState, teacher: str) -> bool:
    """Return whether students continue their teacher. Pretrained weights are a better start; random ones are not."""
    if run.options.warm is not None:
        return run.options.warm
    root = _root(run, teacher)
    if run.options.student or root is None:
        return False
    with suppress(NslabelsError):  # the weights that it started from may be gone
        return not (root.pretrained and models.resolve(run.ctx.store, root.origin))
    return True


def _count_rounds(run: RunState, *, warm: bool) -> int:
    options = run.options
    listed = max(len(as_tuple(options.student)), len(as_tuple(options.ratio)))
    if options.rounds or listed > 1:
        return options.rounds or listed
    return 3 if options.paper or (run.ctx.device.type == "cuda" and not warm) else 1


def _is_gaining(run: RunState, student: Model, number: int, rounds: int) -> bool:
    gain = run.gain(student)
    if gain is None or gain >= MIN_GAIN or number == rounds:
        return True
    run.ctx.reporter.note(f"The gain has faded, so the run stops after round {number} of {rounds}.")
    return False


def _judge(ctx: Context, teacher: str, student: str, control: str | None) -> tuple[Verdict, list[Score]]:
    """Compare the student with the others: on test if there is one, which nothing before has read, and else on val."""
    names = [student, teacher, *filter(None, [control])]
    for split in ("test", "val"):
        found = evaluate_models(ctx.store, names, split, ctx.device, ctx.precision, ctx.reporter)
        if found is None:
            continue
        if left_out := found.eval_set.trained_on + found.unreadable:
            ctx.reporter.note(
                f"{left_out:,} {split} images are left out: a model trained on them, or they can't be read."
            )
        if split == "val":
            ctx.reporter.note(
                "The verdict is on val, which also steered the run. Add test images for an untouched one."
            )
        ours, first, *others = found.scores
        return judge(split, dict(zip(names, found.correct, strict=True))), [first, ours, *others]
    return Verdict(), []


def _save_as(ctx: Context, best: str, name: str) -> str:
    """Store the best model again under `name`. Its first name stays, since iterations and other models cite it."""
    store = ctx.store
    model = store.catalog.find(Model, best)
    if model is None:
        ctx.reporter.note(f"The best model is {best}, which is not in the store, so nothing is named {name}.")
        return best
    folder = model_files.fetch(store, model)
    files = {file: Path(folder, file).read_bytes() for file in model.files}
    copy = replace(model, promoted=True, run=ctx.run, job=name_claim(ctx.run or 0), created=now())
    return (model_files.unreported(store, copy.job) or model_files.save(store, copy, files, name, "")).name
