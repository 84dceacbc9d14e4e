"""`run`: a teacher, rounds of self-training, and a verdict."""

import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nslabels.errors import require
from nslabels.fs import Location
from nslabels.notebook import NotebookDisplay
from nslabels.progress import Callback, Reporter
from nslabels.selection.priors import Prior
from nslabels.selection.query import check_options
from nslabels.stats import Comparison
from nslabels.store import Store, model_files
from nslabels.store.images import TO_LABEL, TRAINABLE, Images
from nslabels.store.records import Model, now
from nslabels.trainer.learner import Workshop
from nslabels.trainer.meter import tensorboard_writer
from nslabels.trainer.recipe import check_ranges
from nslabels.trainer.rounds.beginning import begin, job_of
from nslabels.trainer.rounds.course import Course
from nslabels.trainer.rounds.relabelling import Relabeller
from nslabels.trainer.rounds.settings import PAPER, Settings
from nslabels.trainer.rounds.stages import Stages
from nslabels.trainer.rounds.verdict import judge
from nslabels.trainer.training import INCIDENTAL
from nslabels.vision import models
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import Precision, pick_precision
from nslabels.vision.distributed import launch
from nslabels.vision.scoring import Score


@dataclass(frozen=True, kw_only=True)
class Outcome(NotebookDisplay):
    run: int
    verdict: Literal["better", "worse", "not proven", "not checked"]  # the student, against the teacher and control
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


def run(
    *,
    rounds: int | None = None,
    relabels: int | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    name: str | None = None,
    teacher: str | None = None,
    model: str | None = None,
    init: str | None = None,
    student: str | Sequence[str] | None = None,
    warm: bool | None = None,
    control: bool = True,
    paper: bool = False,
    where: str | None = None,
    balance: int | Literal["auto", "none"] | None = None,
    align: Prior | Literal["none"] | None = None,
    in_domain: bool | None = None,
    top_share: float | None = None,
    adaptive: bool = False,
    weight: str | None = None,
    ratio: float | Sequence[float] | None = None,
    hard: bool = False,
    temperature: float | None = None,
    two_stage: bool = False,
    finetune_size: int | None = None,
    img_size: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    aug: bool = True,
    magnitude: float | None = None,
    color: bool | None = None,
    hflip: float | None = None,
    vflip: float | None = None,
    keep_crops: bool = False,
    seed: int = 0,
    restart: bool = False,
    tensorboard: Location | None = None,
    precision: Precision = "auto",
    device: str | None = None,
    devices: int | None = None,
    compile: bool | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Outcome:
    """Self-train, and say whether the pool helped. What is left as None is picked from the data and the device.

    A run that was stopped carries on when it is started again with the same settings.

    Args:
        rounds: The most students to train, each taught by the one before. They stop when the gain on val fades.
        relabels: How many times the pool is labelled for each student: by its teacher, and then by the student itself.
        minutes: About how long the whole run may take.
        steps: Or else the length of each student's training.
        name: What to call the best model that the run ends with.
        teacher: The first teacher. Default: the newest promoted model; if there is none, one is trained.
        model: Train a new first teacher from this, named as for `train`.
        init: That teacher's starting weights: `scratch` or `pretrained`.
        student: The students' architectures, one for each round. Default: their teacher's.
        warm: Whether a student continues from its teacher's weights. Default: if that was trained from scratch.
        control: Whether to train the control. Without it, a gain may be due to longer training alone.
        paper: The recipe of the Noisy Student paper: 3 fresh students, each on one manifest of `conf > 0.3`, balanced.
        where: A predicate for every manifest, as for `query`.
        balance: As for `query`, or `none`. Default: `auto`.
        align: As for `query`, or `none`. Default: `auto`.
        in_domain: As for `query`, by the first teacher's distances. Default: if there are labelled images.
        top_share: As for `query`. Default: with `auto` balance, growing from half to nearly all.
        adaptive: As for `query`.
        weight: As for `query`.
        ratio: Pseudo-labelled images for each labelled one in a batch: one value, or one for each round.
        hard: Learn the teacher's top class instead of its probabilities.
        temperature: Below 1 sharpens the teacher's probabilities. Default: 0.5.
        two_stage: Train each student on pseudo-labels alone, and then fine-tune it on the labelled images.
        finetune_size: End with a short fine-tune at this image size, with the early layers frozen.
        img_size: The side of the models' input, in pixels.
        batch_size: Images in a step.
        lr: The students' and the control's peak learning rate.
        aug: False turns off all input noise that is not asked for by name.
        magnitude: The greatest strength of a RandAugment op, from 0 to 10.
        color: Whether RandAugment may change colours.
        hflip: The probability of a left-right flip.
        vflip: The probability of an upside-down flip.
        keep_crops: As for `infer`. It speeds up relabelling a pool that is too large to hold in memory.
        seed: Fixes the starting weights, the order of images and the noise.
        restart: Begin a new run, though the same command was stopped midway.
        tensorboard: A folder in which to write the metrics for TensorBoard too.
        precision: `auto` is half precision where the hardware has it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: the best there is.
        devices: How many processes to start on this machine, each with a GPU or a share of the cores.
        compile: Whether to compile the models. Default: when the job is long enough to repay it.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    options, started = dict(locals()), time.monotonic()
    lists: dict[str, Any] = {"student": [student] if isinstance(student, str) else student}
    lists |= {"ratio": [ratio] if isinstance(ratio, int | float) else ratio}
    given = {option: value for option, value in (options | lists).items() if value is not None and value != []}
    settings = Settings(PAPER | given if paper else given)
    _check(settings)
    identity = json.loads(json.dumps({key: value for key, value in given.items() if key not in INCIDENTAL}))
    opened, reporter = Store.open(store), Reporter(progress)

    with launch("run", options) as ranks:
        ranks.require_store(opened)
        shop = Workshop(store=opened, device=ranks.device(device), ranks=ranks, reporter=reporter)
        pick_precision(precision, shop.device)
        record = shop.lead(lambda: begin(opened, settings, identity, reporter))
        shop = replace(shop, caches=ImageCaches(Images(opened).ids(f"{TO_LABEL} OR ({TRAINABLE})")))
        stages = Stages(shop, record, os.fspath(tensorboard) if tensorboard else None)
        relabeller = Relabeller(shop, record.after_iteration, precision, compile, crops=keep_crops)
        first, judged, controlled, best = Course(stages, relabeller, settings, started).teach()
        verdict = shop.lead(lambda: judge(shop, first, judged, controlled, precision))
        if name is not None:
            best = shop.lead(lambda: _named(shop, best, name, record.number))
        # `query` and `sql` go by the newest iteration, which must not be a half-trained or a rejected student's.
        relabeller.label(models.load(opened, best), newest=True)
        stages.update(student=judged, control=controlled, best=best, verdict=verdict.word)

    seconds = {stage: stages.seconds[stage] for stage in ("teacher", "student", "control")}
    return Outcome(
        run=record.number,
        verdict=verdict.word,
        best=best,
        path=opened.model_folder(best) if opened.catalog.find(Model, best) else None,
        teacher=first,
        student=judged,
        control=controlled,
        split=verdict.split,
        images=verdict.images,
        models=verdict.scores,
        comparisons=verdict.comparisons,
        iterations=[each.number for each in opened.complete_iterations() if each.number > record.after_iteration],
        seconds=seconds | {"relabelling": relabeller.seconds, "total": time.monotonic() - started},
        notes=reporter.notes,
    )


def _check(settings: Settings) -> None:
    for option in ("rounds", "relabels", "minutes"):
        require(settings[option] is None or 0 < settings[option] < math.inf, f"--{option} must be above 0.")
    require(not (settings["minutes"] and settings["steps"]), "Give a budget in --minutes or in --steps, not both.")
    require(settings["init"] in (None, "scratch", "pretrained"), "--init is scratch or pretrained. See --teacher.")
    require(settings["finetune_size"] is None or settings["finetune_size"] >= 8, "--finetune-size must be at least 8.")
    require(not (settings["warm"] and settings["student"]), "A --student of its own architecture can't be --warm.")
    for option in ("student", "ratio"):
        listed = len(settings[option] or ())
        require(listed <= (settings["rounds"] or listed), f"--{option} is given {listed} times, for fewer rounds.")
    for ratio in settings["ratio"] or [1]:
        check_ranges(settings.options | {"ratio": ratio})
    selection = settings.selection(0) | {"top_share": settings["top_share"]}
    check_options(selection["balance"], None, selection["align"], selection["top_share"])
    if settings["tensorboard"] is not None:
        tensorboard_writer()


def _named(shop: Workshop, best: str, name: str, run: int) -> str:
    """Store the best model again under `name`. Its first name stays, since iterations and other models cite it."""
    store, model = shop.store, shop.store.catalog.find(Model, best)
    if model is None:
        shop.reporter.note(f"The best model is {best}, which is not in the store, so nothing is named {name}.")
        return best
    folder = model_files.fetch(store, model)
    files = {file: Path(folder, file).read_bytes() for file in model.files}
    copy = replace(model, promoted=True, run=run, job=job_of(run), created=now())
    return (model_files.unreported(store, copy.job) or model_files.save(store, copy, files, name, "")).name
