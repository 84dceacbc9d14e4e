"""`query`: filter and balance an iteration into a manifest."""

from dataclasses import dataclass
from typing import Literal, get_args

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import listing, require
from nslabels.fs import Location
from nslabels.notebook import NotebookDisplay
from nslabels.progress import Callback, Reporter
from nslabels.relations.predicates import check_number, check_predicate
from nslabels.relations.sql import explained
from nslabels.relations.views import Views
from nslabels.selection import summary
from nslabels.selection.priors import Prior
from nslabels.selection.selector import Selector
from nslabels.store import Store, manifests, tables
from nslabels.store.connection import connect
from nslabels.store.images import Images

_MAX_SAMPLES = 10**12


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


def query(
    predicate: str | None = None,
    *,
    balance: int | Literal["auto"] | None = None,
    max_repeat: int | None = None,
    align: Prior | None = None,
    in_domain: bool = False,
    top_share: float | None = None,
    adaptive: bool = False,
    weight: str | None = None,
    iteration: int | None = None,
    out: Location | None = manifests.DEFAULT_PATH,
    dry_run: bool = False,
    explain: bool = False,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Selection:
    """Select pool images for a student to train on.

    Args:
        predicate: A SQL condition on the columns of `labels`, such as `conf > 0.3`. Default: every image.
        balance: Samples for each class: its most confident images, repeated if it has too few. With `"auto"`, each
            class gets its estimated share of the pool. Default: every candidate once.
        max_repeat: The most times that one image may appear.
        align: Rescale the teacher's probabilities until the classes have the pool's estimated shares (`auto`), the
            labelled set's, or equal ones. The predicate and the student get the rescaled labels.
        in_domain: If many pool images are further from the labelled ones than held-out images are, leave those out
            before all else. It goes by the newest `distance` up to this iteration.
        top_share: Keep this share of each class, the most confident first.
        adaptive: Give each class a threshold of its own, lower for those that the teacher finds hard.
        weight: A SQL expression, such as `conf`, for how much each image counts in the loss. Default: 1.
        iteration: Which labels to select from. Default: the newest complete iteration.
        out: Where to write a copy of the manifest. With None it is only in the store.
        dry_run: Write nothing, and estimate on val how precise the selection and other thresholds would be.
        explain: A dry run that shows the SQL, which is also in every result's `sql`.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Notice`.
    """
    check_options(balance, max_repeat, align, top_share)
    used: dict[str, object] = {"in_domain": in_domain, "align": align, "adaptive": adaptive}
    used |= {"weight": weight, "top_share": top_share}
    opened, reporter, dry_run = Store.open(store), Reporter(progress), dry_run or explain
    source, images = opened.iteration(iteration), Images(opened)
    destination = None if out is None or dry_run else manifests.check_destination(opened, out)
    with connect() as db:
        views = Views(db, images, f"{predicate or ''}\n{weight or ''}", selecting=True)
        selector = Selector(views, source, reporter, in_domain=in_domain)
        candidates = selector.filter(predicate, weight, align, adaptive=adaptive)
        table = selector.balance(candidates, balance, top_share, max_repeat)
        totals = {name: pc.sum(table[name]).as_py() for name in ("images", "samples")}
        pool, manifest, thresholds = selector.pool, None, None
        if dry_run:
            table = summary.with_precision(db, images, selector.relation, table, predicate)
            thresholds = summary.by_threshold(db, selector.unfiltered, pool.size)
        else:
            manifest = manifests.save(
                opened,
                candidates.selected(),
                opened.classes(source.classes),
                iteration=source.number,
                labels_version=pool.labels.table.version,
                images_version=tables.pin(images.table),
                predicate=predicate,
                balance=balance,
                max_repeat=max_repeat,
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
        explained=explain,
        notes=reporter.notes,
        **totals,
    )


def check_options(balance: object, max_repeat: object, align: object, top_share: float | None) -> None:
    require(
        balance in (None, "auto") or (isinstance(balance, int) and 0 < balance <= _MAX_SAMPLES),
        f"--balance must be `auto` or a whole number from 1 to {_MAX_SAMPLES:,}, not {balance}.",
    )
    require(max_repeat is None or (isinstance(max_repeat, int) and max_repeat > 0), "--max-repeat must be 1 or more.")
    require(align in (None, *get_args(Prior)), f"--align must be one of {listing(get_args(Prior))}, not {align}.")
    require(top_share is None or 0 < top_share <= 1, f"--top-share must be above 0 and at most 1, not {top_share}.")
    require(
        top_share is None or not isinstance(balance, int),
        "--balance N already says how many of each class to keep. Leave out --top-share, or use --balance auto.",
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
