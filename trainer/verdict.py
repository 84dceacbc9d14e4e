"""The end of a run: judging the student, and handing over the one model that the verdict allows."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nslabels.errors import counted
from nslabels.options.images import Split
from nslabels.stats import Verdict, compare, judge
from nslabels.store import model_files
from nslabels.store.images import Images
from nslabels.store.records import Model, now
from nslabels.trainer.job import Context
from nslabels.trainer.state import name_claim
from nslabels.vision import models
from nslabels.vision.frozen import new_record
from nslabels.vision.scoring import ModelScores, Score, evaluate_models


@dataclass(frozen=True, kw_only=True)
class RunModels:
    """The models that a run's verdict compares."""

    teacher: str | None  # None for imported labels
    student: str
    control: str | None
    student_was_named: bool  # by `--student`: it is then the result, even if it trails its teacher
    prefer_teacher: bool = False  # where no held-out image tells them apart


@dataclass(frozen=True, kw_only=True)
class Judged:
    """The verdict on a run's student, and the model that the run ends with."""

    verdict: Verdict
    scores: list[Score]  # of the teacher, the student and the control, as far as there are any
    best: str


@dataclass(frozen=True, kw_only=True)
class Size:
    """How large and how fast a model is."""

    parameters: int
    megabytes: float
    milliseconds: float  # for one image on this machine's CPU, in fp32


def judge_run(ctx: Context, run: RunModels) -> Judged:
    """Compare the student with the others: on test if there is one, which nothing before has read, and else on val.

    The best model is the most accurate on val. Test can only veto: a model that it proves worse is passed over.
    """
    names = [name for name in (run.student, run.teacher, run.control) if name]
    candidates = [name for name in names if name != run.teacher or not run.student_was_named]
    on_val = _evaluate(ctx, names, "val")
    if run.prefer_teacher:
        candidates.sort(key=lambda name: name != run.teacher)
    if on_val and not run.student_was_named:
        candidates.sort(key=lambda name: -on_val.scores[names.index(name)].accuracy)
    found = _evaluate(ctx, names, "test") or on_val
    if found is None:
        return Judged(verdict=Verdict(), scores=[], best=candidates[0])

    split = found.eval_set.name
    if left_out := found.eval_set.trained_on + found.unreadable:
        some = counted(left_out, f"{split} image", "are")
        ctx.reporter.note(f"{some} left out, as unreadable or seen in training.")
    if found is on_val:
        ctx.reporter.note("The verdict is on val, which also steered the run. Add test images for an untouched one.")
    correct = dict(zip(names, found.correct, strict=True))
    word = judge(split, {name: correct[name] for name in names if name in candidates}).word

    def is_beaten(name: str) -> bool:
        return any(compare(other, correct[other], name, correct[name]).verdict == "worse" for other in candidates)

    best = next(name for name in candidates if not is_beaten(name))
    if best != candidates[0]:
        ctx.reporter.note(f"{candidates[0]} is proven worse on {split}, so the run ends with {best} instead.")
    scores = sorted(found.scores, key=lambda score: score.name != run.teacher)
    return Judged(verdict=replace(judge(split, correct), word=word), scores=scores, best=best)


def _evaluate(ctx: Context, names: list[str], split: Split) -> ModelScores | None:
    return evaluate_models(ctx.store, names, split, ctx.device, ctx.precision, ctx.reporter)


def hand_over(ctx: Context, best: str, name: str | None) -> Model:
    """Make `best` the store's default model. With `name`, or if it is from outside, it is stored anew.

    A model keeps its first name too, since iterations and other models cite that.
    """
    store = ctx.store
    job = name_claim(ctx.run or 0)
    model = model_files.saved_by_job(store, job) or store.catalog.find(Model, best)
    if model is None:
        classifier = models.load(store, best)
        record = new_record(store, classifier, best, Images(store).pin())
        model = model_files.save(
            store, replace(record, run=ctx.run, job=job), models.model_files(classifier), name, "teacher"
        )
    elif name and model.job != job:
        folder = model_files.fetch(store, model)
        files = {file: Path(folder, file).read_bytes() for file in model.files}
        model = model_files.save(store, replace(model, run=ctx.run, job=job, created=now()), files, name, "")
    return model_files.make_default(store, model)


@torch.no_grad()
def measure_size(ctx: Context, name: str) -> Size:
    classifier = models.load(ctx.store, name)
    image = torch.zeros(1, *classifier.preprocessing.input_size)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        classifier.network(image)
        times.append(time.perf_counter() - started)
    return Size(
        parameters=models.count_parameters(classifier.network),
        megabytes=sum(tensor.nbytes for tensor in classifier.network.state_dict().values()) / 1e6,
        milliseconds=1000 * min(times),
    )
