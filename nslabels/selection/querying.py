"""`query`: filter and balance an iteration into a manifest."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import NslabelsError, require
from nslabels.inline import Inline
from nslabels.progress import Callback, Reporter
from nslabels.relations.predicates import check_predicate
from nslabels.relations.session import Connection, connect
from nslabels.relations.statement import explained
from nslabels.relations.views import Views
from nslabels.selection import preview, script, summary
from nslabels.selection.pool import define_pool
from nslabels.selection.shares import estimate_shares
from nslabels.store import Location, Store, manifests, tables
from nslabels.store.images import Images

_MOST_SAMPLES = 10**12
_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


@dataclass(frozen=True, kw_only=True)
class Selection(Inline):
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
    notes: list[str]


def query(
    predicate: str | None = None,
    *,
    balance: int | Literal["auto"] | None = None,
    max_repeat: int | None = None,
    iteration: int | None = None,
    out: Location | None = manifests.DEFAULT_PATH,
    dry_run: bool = False,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Selection:
    """Select pool images for a student to train on.

    Args:
        predicate: A SQL condition on the columns of `labels`, such as `conf > 0.3`. Default: every image.
        balance: Samples for each class: its most confident images, repeated if it has too few. With `"auto"`, each
            class gets its estimated share of the pool. Default: every candidate once.
        max_repeat: The most times that one image may appear.
        iteration: Which labels to select from. Default: the newest complete iteration.
        out: Where to write a copy of the manifest. With None it is only in the store.
        dry_run: Write nothing, and estimate on val how precise the selection and other thresholds would be.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Notice`.
    """
    require(
        balance in (None, "auto") or (isinstance(balance, int) and 0 < balance <= _MOST_SAMPLES),
        f"--balance must be `auto` or a whole number from 1 to {_MOST_SAMPLES:,}, not {balance}.",
    )
    require(max_repeat is None or (isinstance(max_repeat, int) and max_repeat > 0), "--max-repeat must be 1 or more.")
    opened, reporter = Store.open(store), Reporter(progress)
    source, images = opened.iteration(iteration), Images(opened)
    classes = opened.classes(source.classes)
    destination = None if out is None or dry_run else manifests.check_destination(opened, out)

    with connect() as db:
        views = Views(db, images, predicate or "", selecting=True)
        pool = define_pool(views, images, source, reporter)
        sql = script.candidates(predicate, source.images, images.count)
        with explained("The predicate"):
            if predicate is not None:
                check_predicate(views, predicate, "pool", source)
            db.execute(sql)
        count = db.execute("SELECT sum(n) FROM histogram").fetchall()[0][0]
        if not count:
            raise NslabelsError(_nothing_passed(db, predicate, source.number))

        shares = estimate_shares(db, images, pool.labels, classes) if balance else np.empty(0)
        quota = np.rint(shares * count).clip(1).astype(int).tolist() if balance == "auto" else balance
        balancing = script.balance(quota, max_repeat)
        db.execute(balancing)
        sql += balancing
        table = summary.by_class(classes, db.table("quotas").to_arrow_table())
        totals = {name: pc.sum(table[name]).as_py() for name in ("images", "samples")}

        if predicate is not None and count == pool.size:
            reporter.note(f"The predicate removed nothing: all {pool.size:,} pool images pass it.")
        for text in summary.remarks(table, images.class_counts()):
            reporter.note(text)
        if isinstance(balance, int):
            for text in summary.forced_balance(shares[table["candidates"].to_numpy() > 0]):
                reporter.note(text)

        manifest, thresholds = None, None
        if dry_run:
            table = preview.with_precision(db, images, table, predicate)
            thresholds = preview.by_threshold(db, pool.size)
        else:
            rows = db.sql(f"""
                SELECT id, {views.class_list(source.classes)}[label_id + 1] AS label, conf, repeats, 1 AS weight
                FROM (FROM selected ORDER BY id)""").to_arrow_reader(tables.FRAGMENT_ROWS)
            manifest = manifests.save(
                opened,
                rows,
                iteration=source.number,
                labels_version=pool.labels.table.version,
                images_version=tables.pin(images.table),
                predicate=predicate,
                balance=balance,
                max_repeat=max_repeat,
                sql=sql,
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
        candidates=count,
        classes=table,
        thresholds=thresholds,
        sql=sql,
        notes=reporter.notes,
        **totals,
    )


def _nothing_passed(db: Connection, predicate: str | None, iteration: int) -> str:
    found = db.execute(
        "SELECT quantile_cont(conf, ?) FROM pool ANTI JOIN unselectable USING (id)", [list(_QUANTILES.values())]
    ).fetchall()[0][0]
    quantiles = ", ".join(f"{name} {value:.3f}" for name, value in zip(_QUANTILES, found, strict=True))
    return (
        f"No pool image of iteration {iteration} satisfies `{predicate}`, so no manifest was written. "
        f"Loosen the predicate. The pool's confidence quantiles: {quantiles}."
    )
