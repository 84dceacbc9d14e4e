"""The report's answer: whether the pool helped and which model is the result, in plain words."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa

from nslabels.errors import counted
from nslabels.options.images import Split
from nslabels.progress import Reporter
from nslabels.selection.leaks import held_out_trained_on
from nslabels.stats import Comparison, Verdict, judge, overall
from nslabels.store import Store, lineage, predictions
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model, Run

SPLITS: tuple[Split, ...] = ("test", "val")  # in order of preference


class StoredPredictions:
    """Reads models' predictions on val and test, less the images that a model has since turned out to have seen."""

    def __init__(self, images: Images, reporter: Reporter) -> None:
        self.images = images
        self._reporter = reporter
        self._read: dict[tuple[str, Split], pa.Table | None] = {}

    def of(self, digest: str, split: Split) -> pa.Table | None:
        """Return `id`, `label`, `conf`, `true_label` and `correct` in id order, or None if there are no such rows."""
        if (digest, split) not in self._read:
            rows = predictions.with_truth(self.images, digest, split)
            model = lineage.stored_model(self.images.store, digest)
            if rows is not None and model:
                rows = rows.filter(~held_out_trained_on(self.images, [model], rows["id"].to_numpy(), self._reporter))
            self._read[digest, split] = rows or None
        return self._read[digest, split]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A verdict on a student, and the part that each model plays in it."""

    verdict: Verdict
    student: str
    teacher: str | None = None
    control: str | None = None
    best: str | None = None  # which of those a run ended with
    student_was_named: bool = False  # then the verdict is against the control alone
    teacher_used_pool: bool = False  # as a head on frozen features does
    run: Run | None = None


@dataclass(frozen=True)
class Figure:
    role: str
    model: str
    accuracy: float
    is_result: bool


@dataclass(frozen=True)
class Answer:
    headline: str
    details: list[str]  # sentences
    figures: list[Figure]


def find_verdict(stored: StoredPredictions) -> Finding | None:
    """Return the verdict of the run that made the newest model. If no run did, judge that against its first teacher."""
    store = stored.images.store
    newest = next(reversed(store.catalog.all(Model)), None)
    if newest is None:
        return None
    if (run := store.catalog.find(Run, newest.run or 0)) and run.student:
        return _of_run(stored, run)
    for iteration in reversed(lineage.teaching(store, newest)):
        if verdict := _judge(stored, {newest.name: newest.digest, iteration.teacher: iteration.teacher_digest}):
            used_pool = _used_pool(store, iteration.teacher_digest)
            return Finding(verdict=verdict, student=newest.name, teacher=iteration.teacher, teacher_used_pool=used_pool)
    return None


def _of_run(stored: StoredPredictions, run: Run) -> Finding | None:
    """Compare a run's models again as it did, from their stored predictions."""
    assert run.student is not None
    store = stored.images.store
    known = {each.teacher: each.teacher_digest for each in store.catalog.all(Iteration)}
    known |= {each.name: each.digest for each in store.catalog.all(Model)}
    digests = {name: known[name] for name in (run.student, run.teacher, run.control) if name and known.get(name)}
    verdict = _judge(stored, digests)
    if verdict is None:
        return None
    student_was_named = bool(run.options.get("student"))
    if student_was_named:
        verdict = replace(verdict, word=overall([each for each in verdict.comparisons if each.baseline == run.control]))
    teacher = run.teacher if run.teacher in digests else None
    # With `--name`, the result is a copy of one of them.
    best = next((name for name, digest in digests.items() if digest == known.get(run.best or "")), teacher)
    return Finding(
        verdict=verdict,
        student=run.student,
        teacher=teacher,
        control=run.control,
        best=run.best if run.best in digests else best,
        student_was_named=student_was_named,
        teacher_used_pool=_used_pool(store, digests.get(teacher or "", "")),
        run=run,
    )


def _judge(stored: StoredPredictions, digests: dict[str, str]) -> Verdict | None:
    """Judge the first model against the others: on test if all were scored there, and else on val."""
    for split in SPLITS:
        scored = {name: rows for name, digest in digests.items() if (rows := stored.of(digest, split))}
        if len(scored) < len(digests):
            continue
        shared = reduce(np.intersect1d, (rows["id"].to_numpy() for rows in scored.values()))
        if len(shared):
            correct = {name: rows["correct"].to_numpy()[np.isin(rows["id"], shared)] for name, rows in scored.items()}
            return judge(split, correct)
    return None


def _used_pool(store: Store, digest: str) -> bool:
    model = lineage.stored_model(store, digest)
    return bool(model and model.recipe.get("pool_images"))


def in_words(finding: Finding) -> Answer:
    """Return a verdict as a reader who has not seen the models' names would want it."""
    verdict = finding.verdict
    against = {each.baseline: each for each in verdict.comparisons}
    teacher = against.get(finding.teacher or "")
    control = against.get(finding.control or "")
    roles = {finding.teacher: "teacher", finding.control: "control", finding.student: "student"}
    images = counted(verdict.images, f"{verdict.split} image")

    details = []
    if finding.run and finding.best:
        details.append(
            f"The run's result is the {roles[finding.best]}, {finding.run.best}, which is right on "
            f"{verdict.accuracies[finding.best]:.1%} of {images}."
        )
    if teacher:
        details.append(
            f"{'The' if details else f'On {images}, the'} student fixed {teacher.fixed:,} of the teacher's answers and "
            f"broke {teacher.broke:,}: {_interval(teacher)}."
        )
    if control:
        details.append(f"Against the control, which trained as long on the labels alone: {_interval(control)}.")
    elif teacher and teacher.difference > 0:
        details.append("There is no control, so longer training may account for part of it.")
    if finding.run and finding.run.verdict not in (None, verdict.word):
        details.append(
            f'At the time, the verdict was "{finding.run.verdict}". The held-out images or their labels have changed '
            "since, and this page uses today's."
        )
    figures = [
        Figure(role, name, verdict.accuracies[name], name == finding.best) for name, role in roles.items() if name
    ]
    return Answer(_headline(finding, None if finding.student_was_named else teacher, control), details, figures)


def _headline(finding: Finding, teacher: Comparison | None, control: Comparison | None) -> str:
    """Return the answer in one sentence, from the comparisons that the verdict rests on."""
    accuracies = finding.verdict.accuracies
    student = accuracies[finding.student]
    word = finding.verdict.word
    main = teacher or control
    if main is None:
        return f"The student is right on {student:.1%} of {finding.verdict.split} images, with no control to compare"
    before = accuracies[main.baseline]
    change = f"accuracy stayed at {student:.1%}"
    if main.difference:
        direction = "rose" if main.difference > 0 else "fell"
        change = f"accuracy {direction} {100 * abs(main.difference):.1f} points, from {before:.1%} to {student:.1%}"

    if word == "better":
        return f"The pool helped: {change}"
    # A teacher that has learnt from the pool too says nothing about whether the pool helps.
    if main is teacher and finding.teacher_used_pool and main.verdict != "better":
        if main.verdict == "worse":
            return f"The teacher is the better model: it is right on {before:.1%}, and its student on {student:.1%}"
        if word != "worse":
            return f"It is not proven that the student beats its teacher: {change}, which may be chance"
    if main.verdict == "worse":
        return f"The pool did not help: {change}"
    if control and word == "worse":
        without = accuracies[control.baseline]
        return f"The pool did not help: accuracy is {student:.1%} with it, and {without:.1%} without it"
    doubt = "but longer training may explain that" if main.verdict == "better" else "which may be chance"
    return f"It is not proven that the pool helped: {change}, {doubt}"


def _interval(comparison: Comparison) -> str:
    low, high = (100 * end for end in comparison.interval)
    return f"{100 * comparison.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
