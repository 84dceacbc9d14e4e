"""`run`: a teacher, rounds of self-training, and a verdict."""

import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nslabels.notebook import NotebookDisplay
from nslabels.options.training import RunOptions
from nslabels.progress import Reporter
from nslabels.stats import Comparison
from nslabels.store import Store, model_files
from nslabels.store.images import TO_LABEL, TRAINABLE, Images
from nslabels.store.records import Model, now
from nslabels.trainer.learner import Workshop
from nslabels.trainer.rounds.beginning import begin, job_of
from nslabels.trainer.rounds.course import Course
from nslabels.trainer.rounds.relabelling import Relabeller
from nslabels.trainer.rounds.settings import PAPER, Settings
from nslabels.trainer.rounds.stages import Stages
from nslabels.trainer.rounds.verdict import judge
from nslabels.trainer.train import INCIDENTAL
from nslabels.vision import models
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import pick_precision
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


def run(asked: RunOptions) -> Outcome:
    started = time.monotonic()
    given = {option: value for option, value in vars(asked).items() if value is not None and value != ()}
    paper, store, progress, device, precision = asked.paper, asked.store, asked.progress, asked.device, asked.precision
    tensorboard, compile, keep_crops, name = asked.tensorboard, asked.compile, asked.keep_crops, asked.name
    settings = Settings(PAPER | given if paper else given)
    identity = json.loads(json.dumps({key: value for key, value in given.items() if key not in INCIDENTAL}))
    opened, reporter = Store.open(store), Reporter(progress)

    with launch(run, asked) as ranks:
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
