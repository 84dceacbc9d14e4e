"""`run`: Noisy Student training. A teacher labels the pool, and a noised student becomes the next teacher."""

import time
from dataclasses import dataclass, replace
from functools import partial

from nslabels.active.audit import note_wrong_labels
from nslabels.errors import NslabelsError
from nslabels.notebook import NotebookDisplay
from nslabels.options.training import RunOptions, TrainOptions
from nslabels.selection.filters import NothingSelected
from nslabels.stats import Comparison, VerdictWord
from nslabels.store import model_files
from nslabels.store.features import Features
from nslabels.store.images import KNOWN, TO_LABEL, Images
from nslabels.store.records import Iteration, Model
from nslabels.trainer import budget, config, students
from nslabels.trainer.control import control_options
from nslabels.trainer.job import Context, open_context
from nslabels.trainer.model import check_name
from nslabels.trainer.plan import Plan, make_plan, measure_data, within_budget
from nslabels.trainer.relabel import Relabeller
from nslabels.trainer.state import RunState, begin, check_run, find_stopped, name_claim
from nslabels.trainer.teacher import TeacherChoice, choose_teacher, try_backbones
from nslabels.trainer.verdict import RunModels, Size, hand_over, judge_run, measure_size
from nslabels.vision.backbone import Backbone, load_backbone
from nslabels.vision.cache import ImageCaches
from nslabels.vision.frozen import HeadJob
from nslabels.vision.scoring import Score

MIN_GAIN = 0.002  # on val, for another round to be tried
_PAPER = RunOptions(
    frozen=False,
    relabels=1,
    warm=False,
    where="conf > 0.3",
    balance=130_000,
    align="none",
    temperature=1,
    in_domain=False,
)
# The trusted share of each class grows over a run. A single manifest gets the share of this far through it.
_SINGLE_MANIFEST_PROGRESS = 0.7


@dataclass(frozen=True, kw_only=True)
class Outcome(NotebookDisplay):
    """The result of `run`."""

    run: int
    verdict: VerdictWord  # on the student, against the teacher and the control; with `--student`, the control alone
    best: str  # the model that the run ends with, which is now the default one
    best_is: str  # which of the next three that is
    path: str
    accuracy: float | None  # of the best model, on the split that the verdict is on
    teacher: str
    student: str
    control: str | None  # the student's architecture and steps, on the labelled images alone
    split: str | None  # that the verdict is on
    images: int
    models: list[Score]  # the teacher, the student and the control
    comparisons: list[Comparison]  # the student against the other two
    sizes: dict[str, Size]  # of the best model and, if that is a named student, of the teacher
    iterations: list[int]  # that this run wrote
    seconds: dict[str, float]  # teacher, student, relabelling, control and total
    notes: list[str]


def self_train(run: RunState, relabeller: Relabeller) -> RunModels:
    """Make a teacher, then students that each learn from the best model before them, and then a control."""
    first_teacher = teacher = _first_teacher(run, relabeller)
    rounds = students.plan_rounds(run, first_teacher)
    relabeller.rounds = rounds.count
    relabeller.distilling = rounds.distils
    trained: list[Model] = []

    for number in range(1, rounds.count + 1):
        try:
            student = _train_round(run, relabeller, teacher, rounds.options(number, teacher), number)
        except NothingSelected:
            if not trained:
                raise
            run.ctx.reporter.note(f"None of {teacher}'s labels passes, so the run stops before round {number}.")
            break
        trained.append(student)
        if student.promoted:
            teacher = student.name
        if rounds.may_stop_after(number) and not _is_gaining(run, student, number, rounds.count):
            break

    student = rounds.best(trained)
    tuned = _fine_tune_larger(run, student)
    return RunModels(
        teacher=first_teacher,
        student=tuned.name,
        control=_train_control(run, student, tuned=tuned is not student),
        student_was_named=bool(run.options.student),
        prefer_teacher=students.starts_from_head(run, student),
    )


def _train_round(
    run: RunState, relabeller: Relabeller, teacher: str | None, options: TrainOptions, number: int
) -> Model:
    """Label the pool with the teacher, select from it, and train a student, which relabels the pool as it learns."""
    stage = f"round {number}"
    rounds = relabeller.rounds
    baseline = None if run.options.student and number == rounds else teacher  # a named student is kept in any case
    student = run.finished(stage)
    if student is None:
        started = run.elapsed
        if teacher:
            iteration = relabeller.label(teacher, distances=number == 1)
        else:
            iteration = run.ctx.store.iteration(run.first_teacher.imported)
        labelling_seconds = run.elapsed - started
        is_single = rounds == 1 and relabeller.relabels == 1
        manifest = relabeller.select(iteration, number, _SINGLE_MANIFEST_PROGRESS if is_single else 0)

        options = budget.fit_student_to_minutes(
            run, stage, options, manifest, rounds - number + 1, labelling_seconds, relabeller.relabels
        )
        job = run.prepare(stage, options, manifest, Images(run.ctx.store).table.count_rows("selectable"))
        ends = budget.segment_ends(run, stage, job, relabeller.relabels)
        if rounds == 1 and len(ends) == 1:  # the budget may only now have shown that there is a single manifest
            job = replace(
                job, manifest=relabeller.select(iteration, number, _SINGLE_MANIFEST_PROGRESS), pseudo_labeled=None
            )
        relabelling = f", in which the student relabels the pool {len(ends) - 1:,} times" if len(ends) > 2 else ""
        run.ctx.reporter.note(f"Round {number} of {rounds}{relabelling}.")
        role, rival = ("pretrained", None) if run.options.two_stage else ("student", baseline)
        student = run.train(stage, role, job, rival, ends, partial(relabeller.relabel, number, ends))
    if run.options.two_stage:
        return run.train_on_labels(f"{stage} tuned", "student", students.fine_tune_options(run, student), baseline)
    return student


def run(options: RunOptions) -> Outcome | Plan:
    """Self-train, judge the result, and leave the best model as the default one, with its labels as the newest."""
    started = time.monotonic()
    paper = _PAPER if options.classes is None else replace(_PAPER, frozen=None)  # class names need a head
    settings = config.with_defaults(options, paper) if options.paper else options
    with open_context(run, options) as ctx:
        store = ctx.store
        stopped = ctx.on_rank0(lambda: find_stopped(store, options))
        check_name(store, options.name, name_claim(stopped.number if stopped else 0))
        if stopped:
            ctx.reporter.note(f"Resuming run {stopped.number}. To start afresh, pass --restart.")
            choice = TeacherChoice(**stopped.plan["first teacher"])
        else:
            choice = ctx.on_rank0(lambda: _checked_teacher(ctx, settings))
        plan = ctx.on_rank0(lambda: make_plan(ctx, settings, choice, measure_data(ctx)))
        if options.dry_run:
            return plan
        if not stopped:
            ctx.reporter.note(plan.describe())

        record = stopped or ctx.on_rank0(lambda: begin(store, options, choice, ctx.reporter))
        ctx = replace(ctx, run=record.number, caches=ImageCaches(Images(store).ids(f"{TO_LABEL} OR ({KNOWN})")))
        state = RunState(ctx, settings, record, started)
        relabeller = Relabeller(state)
        found = self_train(state, relabeller)
        ctx.on_rank0(lambda: note_wrong_labels(Images(store), ctx.reporter))
        judged = ctx.on_rank0(lambda: judge_run(ctx, found))
        best = ctx.on_rank0(lambda: hand_over(ctx, judged.best, options.name))
        relabeller.label(best.name, newest=True)  # since `query` and `sql` read the newest iteration
        state.update(student=found.student, control=found.control, best=best.name, verdict=judged.verdict.word)
        ctx.on_rank0(lambda: model_files.release_name(store, best.name))
        measured = [best.name, found.teacher if found.student_was_named else None]
        sizes = ctx.on_rank0(lambda: {name: measure_size(ctx, name) for name in measured if name})

    seconds = {part: state.seconds[part] for part in ("teacher", "student", "relabelling", "control")}
    return Outcome(
        run=record.number,
        verdict=judged.verdict.word,
        best=best.name,
        best_is={found.teacher: "teacher", found.student: "student", found.control: "control"}[judged.best],
        path=store.model_folder(best.name),
        accuracy=judged.verdict.accuracies.get(judged.best),
        teacher=found.teacher or store.catalog.get(Iteration, choice.imported or 0).teacher,
        student=found.student,
        control=found.control,
        split=judged.verdict.split,
        images=judged.verdict.images,
        models=judged.scores,
        comparisons=judged.verdict.comparisons,
        sizes=sizes,
        iterations=[each.number for each in store.complete_iterations() if each.number > record.after_iteration],
        seconds=seconds | {"total": state.elapsed},
        notes=ctx.reporter.notes,
    )


def _checked_teacher(ctx: Context, options: RunOptions) -> TeacherChoice:
    """Choose the first teacher, and check that the run can be done. Tiny images can do without any download."""
    choice = choose_teacher(ctx.store, options, ctx.reporter)
    check_run(ctx.store, options, choice)
    if choice.backbones and not options.dry_run:
        try:
            load_backbone(ctx.store, choice.backbones[0], ctx.device, options.img_size)
        except NslabelsError as error:
            offline_model = config.default_model(measure_data(ctx), ctx.device)
            if options.frozen or choice.prompts or not offline_model.startswith("nsnet"):
                raise
            ctx.reporter.note(f"The teacher is trained from scratch, which is usually far less accurate. {error}")
            return TeacherChoice(fine_tune={})
    return choice


def _first_teacher(run: RunState, relabeller: Relabeller) -> str | None:
    """Return the name of the first teacher, after making it if need be. Imported labels have none."""
    choice = run.first_teacher
    if run.record.teacher or choice.imported:
        return run.record.teacher
    if choice.fine_tune is None:
        teacher = _fit_heads(run, relabeller)
    else:
        options = config.with_defaults(run.options_for(), TrainOptions.from_given(choice.fine_tune))
        teacher = run.train_on_labels("teacher", "teacher", budget.fit_teacher_to_minutes(run, options))
    run.update(teacher=teacher.name)
    return teacher.name


def _fit_heads(run: RunState, relabeller: Relabeller) -> Model:
    """Store a head on the first backbone and its labels, as an early result. Then see whether more backbones help."""
    ctx = run.ctx
    choice = run.first_teacher
    name, *others = choice.backbones
    first = load_backbone(ctx.store, name, ctx.device, run.options.img_size)
    teacher = run.fit_head("teacher", "teacher", HeadJob(backbones=[first], prompts=choice.prompts))
    relabeller.label(teacher.name)

    if "backbones" not in run.record.plan:
        affordable = [
            each for each in others if each in ctx.on_rank0(partial(within_budget, ctx, run.options, [name, each]))
        ]
        helpful = [each.name for each in try_backbones(ctx.labeller(), first, affordable, choice.prompts)]
        run.update(
            plan=run.record.plan
            | {"backbones": ctx.on_rank0(lambda: within_budget(ctx, run.options, [name, *helpful]))}
        )
    backbones = [first, *(load_backbone(ctx.store, each, ctx.device) for each in run.record.plan["backbones"][1:])]
    if len(backbones) == 1:
        return teacher
    job = HeadJob(backbones=backbones, prompts=choice.prompts)
    larger = run.fit_head("ensemble teacher", "teacher", job, teacher.name)
    return larger if larger.promoted else teacher


def _train_control(run: RunState, student: Model, *, tuned: bool) -> str | None:
    """Train the student's control, and if the student was `tuned` at a larger size, do the same to it."""
    store = run.ctx.store
    if not run.options.control or Images(store).class_counts().keys() != set(store.classes(student.classes)):
        return None
    options = control_options(store, student, run.options_for())
    start = store.catalog.find(Model, options.init or options.model or "")
    if start and start.recipe.get("pool_images"):  # a head that has seen the pool, so one that has not stands in for it
        job = HeadJob(
            backbones=[Backbone(store, store.catalog.get(Features, start.features))], use_pool=False, layer=start.layer
        )
        options = replace(options, model=None, init=run.fit_head("control head", "pretrained", job).name)
    control = run.train_on_labels("control", "control", options)
    if tuned:
        options = students.fine_tune_options(run, control, run.options.finetune_size)
        control = run.train_on_labels("control larger", "control", options)
    return control.name


def _fine_tune_larger(run: RunState, student: Model) -> Model:
    """Return the student fine-tuned at `--finetune-size` (FixRes), unless that is not asked for or makes it worse."""
    size = run.options.finetune_size
    if not size or not student.promoted:
        return student
    tuned = run.train_on_labels("larger", "student", students.fine_tune_options(run, student, size), student.name)
    return tuned if (run.gain(tuned) or 0) >= 0 else student


def _is_gaining(run: RunState, student: Model, number: int, rounds: int) -> bool:
    gain = run.gain(student)
    if student.promoted and (gain is None or gain >= MIN_GAIN):
        return True
    if student.promoted and number < rounds:
        run.ctx.reporter.note(f"The gain has faded, so the run stops after round {number} of {rounds}.")
    return False
