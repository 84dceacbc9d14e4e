"""`query`: filter and balance an iteration into a manifest."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.maintenance import jobs
from nslabels.notebook import NotebookDisplay
from nslabels.options.selection import QueryOptions
from nslabels.progress import Reporter
from nslabels.relations.predicates import check_number, check_predicate
from nslabels.relations.sandbox import sandbox
from nslabels.relations.views import Views
from nslabels.selection import filters, leaks, summary
from nslabels.selection.alignment import align_pool
from nslabels.selection.balance import Candidates, Cuts, find_cuts
from nslabels.selection.out_of_distribution import find_foreign
from nslabels.selection.pool import Pool, define_pool, define_teacher_labels
from nslabels.selection.script import Script
from nslabels.sources.lazy import read_unread
from nslabels.sources.near_copies import find_near_copies
from nslabels.store import Store, manifests
from nslabels.store.connection import Relation, register
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest

_RULES = ("in_domain", "align", "adaptive", "weight", "top_share")  # the options that a manifest keeps in `rules`


@dataclass(frozen=True, kw_only=True)
class Selection(NotebookDisplay):
    """A manifest's summary. `manifest` (its number) and `path` are None after a dry run."""

    manifest: int | None
    path: str | None  # what to pass to `train`
    iteration: int
    pool: int  # the iteration's pool images, less leaks and copies
    leaks: int  # pool images left out for having the content of a labelled, val or test image
    copies: int  # pool images left out for having the content of an earlier one
    candidates: int
    images: int
    samples: int  # images, counting repeats
    classes: pa.Table  # label, candidates, images, samples, max_repeats; in a dry run also its precision on val
    thresholds: pa.Table | None  # in a dry run: coverage and precision at each of several confidences
    sql: str
    explained: bool
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """A selection that has been worked out, and not yet written."""

    pool: Pool
    factors: list[float] | None  # of the alignment
    labels: Relation  # the teacher's, after alignment
    eligible: Relation  # what the predicate reads: those with corrections, less what the adaptive thresholds remove
    candidates: Candidates
    cuts: Cuts
    sql: str


def query(options: QueryOptions) -> Selection:
    """Select pool images for a student to train on."""
    store = Store.open(options.store)
    dry_run = options.dry_run or options.explain
    with nullcontext() if dry_run else jobs.writing(store.path):
        return _select(store, options, dry_run=dry_run)


def _select(store: Store, options: QueryOptions, *, dry_run: bool) -> Selection:
    reporter = Reporter(options.progress)
    iteration = store.iteration(options.iteration)
    store.require_current_classes(iteration)
    destination = None
    if not dry_run:
        destination = None if options.out is None else manifests.check_destination(store, options.out)
        _screen_pool(store, iteration, reporter)
    manifest = None
    thresholds = None
    images = Images(store)
    with sandbox(images, _subject(options.weight)) as db:
        views = Views(db, images, _user_text(options.predicate, options.weight), selecting=True)
        plan = _plan(views, iteration, options, reporter)
        classes = summary.by_class(plan.pool.classes, plan.cuts)
        for text in _warnings(plan, classes, options):
            reporter.note(text)
        if dry_run:
            val = register(db, "_val", views.images.with_labels("val"))
            classes = summary.with_precision(db, classes, plan.eligible, val, options.predicate, plan.cuts)
            thresholds = summary.by_threshold(db, plan.pool, plan.labels, val)
        else:
            manifest = _save(plan, classes, options)
    if manifest and destination:
        manifests.copy(store, manifest, destination)
    return Selection(
        manifest=manifest.number if manifest else None,
        path=str(destination or store.uri(manifest.table)) if manifest else None,
        iteration=iteration.number,
        pool=plan.pool.size,
        leaks=plan.pool.excluded["leak"],
        copies=plan.pool.excluded["copy"],
        candidates=plan.candidates.count,
        images=pc.sum(classes["images"]).as_py(),
        samples=pc.sum(classes["samples"]).as_py(),
        classes=classes,
        thresholds=thresholds,
        sql=plan.sql,
        explained=options.explain,
        notes=reporter.notes,
    )


def current_manifest(store: Store, options: QueryOptions) -> Manifest | None:
    """Return a stored manifest that `query` would only make again, since nothing that it reads has changed."""
    inputs = (store.iteration(options.iteration).number, Images(store).version, _rules(options))
    settings = (options.predicate, options.balance, options.max_repeat)
    for old in store.kept_manifests():
        same_inputs = (old.iteration, old.images_version, old.rules) == inputs
        if same_inputs and (old.predicate, old.balance, old.max_repeat) == settings:
            return old
    return None


def check_expressions(store: Store, predicate: str | None, weight: str | None) -> None:
    """Refuse now what `query` would refuse of any iteration to come."""
    images = Images(store)
    with sandbox(images, _subject(weight)) as db:
        views = Views(db, images, _user_text(predicate, weight), selecting=True)
        _check(views, define_teacher_labels(views, []), predicate, weight, None)


def _screen_pool(store: Store, iteration: Iteration, reporter: Reporter) -> None:
    """Record the leaks that no command has looked for yet: among imported images, or in a store of an older format."""
    imported = not iteration.teacher_digest
    if imported and not leaks.has_many_unread(Images(store)):
        read_unread(store, None, reporter)
    find_near_copies(store, reporter)


def _plan(views: Views, iteration: Iteration, options: QueryOptions, reporter: Reporter) -> _Plan:
    """Apply the rules in their order: out of distribution, alignment, thresholds, the predicate, then balancing."""
    script = Script(views.db)
    out_of_distribution = None
    if options.in_domain:
        script.text, out_of_distribution = find_foreign(views, iteration, reporter)
    pool = define_pool(views, iteration, out_of_distribution, reporter)
    _check(views, pool.relation, options.predicate, options.weight, iteration)

    labels = pool.relation
    factors = None
    if options.align:
        text = _user_text(options.predicate, options.weight)
        labels, factors = align_pool(script, views, pool, pool.target_priors(options.align), text)
    eligible = filters.apply_corrections(script, labels, pool.human, views.class_list(iteration.classes))
    if options.adaptive:
        thresholds = filters.adaptive_thresholds(script, labels, pool.unselectable)
        eligible = filters.above_thresholds(script, eligible, thresholds)
    passing = filters.apply_predicate(script, eligible, pool.unselectable, options.predicate, options.weight)

    candidates = Candidates(
        views.db,
        passing,
        pool.unselectable_ids,
        classes=len(pool.classes),
        max_rows=iteration.images,
        id_limit=views.images.count,
    )
    candidates.scan()
    if not candidates.count:
        raise filters.nothing_selected(views.db, labels, pool.unselectable, options.predicate, iteration.number)
    if options.balance == "auto":
        quota = np.rint(pool.target_priors(options.align) * candidates.count).clip(1).astype(int).tolist()
    else:
        quota = options.balance
    cuts = find_cuts(script, candidates, quota, options.top_share, options.max_repeat)
    return _Plan(
        pool=pool, factors=factors, labels=labels, eligible=eligible, candidates=candidates, cuts=cuts, sql=script.text
    )


def _warnings(plan: _Plan, classes: pa.Table, options: QueryOptions) -> Iterator[str]:
    pool = plan.pool
    labeled = pool.images.class_counts()
    if options.predicate is not None and plan.candidates.count == pool.size:
        yield f"The predicate removed nothing: all {pool.size:,} pool images pass it."
    yield from summary.class_warnings(classes)
    if options.align:  # which would hide a collapse from the candidates' counts
        yield from summary.collapse_warning(pool.classes, pool.predicted_priors, "teacher's labels", labeled)
    else:
        priors = plan.cuts.candidates / plan.candidates.count
        yield from summary.collapse_warning(pool.classes, priors, "candidates", labeled)
    if isinstance(options.balance, int) and options.align in (None, "auto"):
        yield from summary.long_tail_warning(pool.estimated_priors[plan.cuts.candidates > 0])


def _save(plan: _Plan, classes: pa.Table, options: QueryOptions) -> Manifest:
    pool = plan.pool
    return manifests.save(
        pool.images.store,
        plan.candidates.selected(plan.cuts),
        pool.classes,
        iteration=pool.iteration.number,
        labels_version=pool.labels.table.version,
        images_version=pool.images.pin(),
        predicate=options.predicate,
        balance=options.balance,
        max_repeat=options.max_repeat,
        rules=_rules(options),
        factors=plan.factors,
        sql=plan.sql,
        images=pc.sum(classes["images"]).as_py(),
        samples=pc.sum(classes["samples"]).as_py(),
    )


def _check(
    views: Views, labels: Relation, predicate: str | None, weight: str | None, iteration: Iteration | None
) -> None:
    if predicate is not None:
        check_predicate(views, predicate, labels, iteration)
    if weight is not None:
        check_number(views, weight, labels, iteration)


def _rules(options: QueryOptions) -> dict[str, object]:
    return {name: value for name in _RULES if (value := getattr(options, name))}


def _user_text(predicate: str | None, weight: str | None) -> str:
    return f"{predicate or ''}\n{weight or ''}"


def _subject(weight: str | None) -> str:
    return "The predicate" if weight is None else "The predicate or the weight"
