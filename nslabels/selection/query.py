"""`query`: filter and balance an iteration into a manifest."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.notebook import NotebookDisplay
from nslabels.options.selection import QueryOptions
from nslabels.progress import Reporter
from nslabels.relations.predicates import check_number, check_predicate
from nslabels.relations.sql import explained
from nslabels.relations.views import Views
from nslabels.selection import summary
from nslabels.selection.selector import Selector
from nslabels.store import Store, manifests, tables
from nslabels.store.connection import connect
from nslabels.store.images import Images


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


def query(options: QueryOptions) -> Selection:
    """Select pool images for a student to train on."""
    dry_run = options.dry_run
    used: dict[str, object] = {"in_domain": options.in_domain, "align": options.align, "adaptive": options.adaptive}
    used |= {"weight": options.weight, "top_share": options.top_share}
    opened, reporter, dry_run = Store.open(options.store), Reporter(options.progress), dry_run or options.explain
    source, images = opened.iteration(options.iteration), Images(opened)
    destination = None if options.out is None or dry_run else manifests.check_destination(opened, options.out)
    with connect() as db:
        views = Views(db, images, f"{options.predicate or ''}\n{options.weight or ''}", selecting=True)
        selector = Selector(views, source, reporter, in_domain=options.in_domain)
        candidates = selector.filter(options.predicate, options.weight, options.align, adaptive=options.adaptive)
        table = selector.balance(candidates, options.balance, options.top_share, options.max_repeat)
        totals = {name: pc.sum(table[name]).as_py() for name in ("images", "samples")}
        pool, manifest, thresholds = selector.pool, None, None
        if dry_run:
            table = summary.with_precision(db, images, selector.relation, table, options.predicate)
            thresholds = summary.by_threshold(db, selector.unfiltered, pool.size)
        else:
            manifest = manifests.save(
                opened,
                candidates.selected(),
                opened.classes(source.classes),
                iteration=source.number,
                labels_version=pool.labels.table.version,
                images_version=tables.pin(images.table),
                predicate=options.predicate,
                balance=options.balance,
                max_repeat=options.max_repeat,
                rules={name: value for name, value in used.items() if value},
                factors=selector.factors,
                sql=selector.sql,
                **totals,
            )
    if manifest and destination:
        manifests.copy(opened, manifest, destination)
    return Selection(
        manifest=manifest.number if manifest else None,
        path=str(destination or opened.uri(manifest.table)) if manifest else None,
        iteration=source.number,
        pool=pool.size,
        leaks=pool.left_out["leak"],
        copies=pool.left_out["copy"],
        candidates=candidates.count,
        classes=table,
        thresholds=thresholds,
        sql=selector.sql,
        explained=options.explain,
        notes=reporter.notes,
        **totals,
    )


def check_expressions(store: Store, predicate: str | None, weight: str | None) -> None:
    """Refuse now what `query` would refuse of any iteration to come."""
    with connect() as db, explained("The predicate or the weight"):
        views = Views(db, Images(store), f"{predicate or ''}\n{weight or ''}", selecting=True)
        views.create("pool", f"SELECT * EXCLUDE (true_label) FROM ({views.labels([])})")
        if predicate is not None:
            check_predicate(views, predicate, "pool")
        if weight is not None:
            check_number(views, weight, "pool")
