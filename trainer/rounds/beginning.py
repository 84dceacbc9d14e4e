"""Before a run's first step: checking what it will need, holding out val, and recording or finding the run."""

from dataclasses import replace
from typing import Any

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.selection.query import check_expressions
from nslabels.sources.holdout import hold_out
from nslabels.sources.lazy import read_unread
from nslabels.store import Store
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.records import Grouping, Iteration, Run
from nslabels.trainer import saving
from nslabels.trainer.checkpoints import key_of
from nslabels.trainer.rounds.settings import Settings
from nslabels.vision import models

_ENOUGH_TO_HOLD_OUT = 50  # labelled images a class
_HELD_OUT = 10  # a class, at least


def job_of(run: int) -> str:
    """What claims the name of a run's best model."""
    return f"run {run}"


def begin(store: Store, settings: Settings, identity: dict[str, Any], reporter: Reporter) -> Run:
    """The unfinished run that has this `identity`, or else a new one."""
    catalog = store.catalog
    alike = [run for run in catalog.all(Run) if run.options == identity]
    stopped = alike[-1] if alike and not alike[-1].verdict and not settings["restart"] else None
    if settings["name"] is not None:
        saving.check_name(store, settings["name"], job_of(stopped.number if stopped else 0))
    if stopped:
        require(
            stopped.labels == _labels_digest(store),
            f"Run {stopped.number} was stopped, and the labelled images have changed since, so its models could not be "
            "compared fairly. Pass --restart.",
        )
        reporter.note(f"Resuming run {stopped.number}. To start afresh, pass --restart.")
        return stopped

    images, teacher = Images(store), _teacher(store, settings)
    require(images.has("selectable"), "The store has no pool to learn from. Add one with `nslabels add FOLDER`.")
    labeled = images.class_counts()
    require(
        teacher or len(labeled) > 1,
        "A run needs labelled images of two classes or more, or a pretrained --teacher. "
        "Add them with `nslabels add FOLDER --as labeled`.",
    )
    for option in ("two_stage", "finetune_size"):
        require(labeled or not settings[option], f"--{option.replace('_', '-')} needs labelled images.")
    for name in filter(None, [settings["model"], *(settings["student"] or ())]):
        models.resolve(store, name)
    check_expressions(store, settings["where"], settings["weight"])
    if teacher:
        mend = "Name another --teacher, or train a new one with --model."
        images.require_classes(models.load(store, teacher).classes, f"The teacher {teacher}", mend)

    read_unread(store, None, reporter)
    if not images.has("split = 'val'"):
        # A teacher that is there already has learnt from them all.
        if not teacher and labeled.total() >= _ENOUGH_TO_HOLD_OUT * len(labeled):
            _hold_out(store, max(0.1, _HELD_OUT * len(labeled) / labeled.total()), reporter)
        else:
            reporter.note(
                "There are no val images, so nothing is checked during this run: a student that is worse would still "
                "become the next teacher. Add some with `nslabels add FOLDER --as val`."
            )
    store.upgrade()
    run = Run(number=0, options=identity, after_iteration=catalog.next_number(Iteration) - 1, teacher=teacher)
    return catalog.put(lambda: replace(run, number=catalog.next_number(Run), labels=_labels_digest(store)))


def _labels_digest(store: Store) -> str:
    rows = Images(store).read(["true_label", "human_label"], f"({TRAINABLE}) OR human_label IS NOT NULL")
    return key_of(rows.to_pydict())


def _teacher(store: Store, settings: Settings) -> str | None:
    """None if the run is to train one."""
    if settings["teacher"]:
        require(
            not settings["model"] and not settings["init"],
            "--model and --init are for a new teacher: leave out --teacher.",
        )
        return models.resolve(store, settings["teacher"]).name
    promoted = store.promoted_model()
    return promoted.name if promoted and not settings["model"] and not settings["init"] else None


def _hold_out(store: Store, fraction: float, reporter: Reporter) -> None:
    images = Images(store)
    group = next((each.column for each in store.catalog.all(Grouping) if each.column in images.schema.names), None)
    count = hold_out(store, images.ids(TRAINABLE), fraction, group, 0, reporter)
    reporter.note(f"There were no val images, so {count:,} labelled ones are held out as val from now on.")
