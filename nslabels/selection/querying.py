"""`query`: filter and balance an iteration into a manifest."""

import re
from dataclasses import dataclass
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import NslabelsError, require
from nslabels.progress import Callback, Reporter
from nslabels.relations.session import Connection, connect
from nslabels.relations.statement import define_relations, explained
from nslabels.relations.views import Views
from nslabels.selection import script, summary
from nslabels.selection.shares import estimate_shares
from nslabels.store import Location, Store, manifests, tables
from nslabels.store.images import Images
from nslabels.store.labels import open_labels

_MOST_SAMPLES = 10**12
_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


@dataclass(frozen=True, kw_only=True)
class Selection:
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
    classes: pa.Table  # label, candidates, images, samples, max_repeats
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
        dry_run: Summarise, and write nothing.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Notice`.
    """
    require(
        balance in (None, "auto") or (isinstance(balance, int) and 0 < balance <= _MOST_SAMPLES),
        f"--balance must be `auto` or a whole number from 1 to {_MOST_SAMPLES:,}, not {balance}.",
    )
    require(
        max_repeat is None or (isinstance(max_repeat, int) and max_repeat > 0),
        "--max-repeat must be 1 or more.",
    )
    opened, reporter = Store.open(store), Reporter(progress)
    source, images = opened.iteration(iteration), Images(opened)
    classes, labels = opened.classes(source.classes), tables.ById(open_labels(opened, source))
    destination = None if out is None or dry_run else manifests.check_destination(opened, out)

    unselectable = images.read(["split", "excluded"], "NOT selectable")
    labelled_here = labels.positions(unselectable["id"].to_numpy()) >= 0
    pool = source.images - int(labelled_here.sum())
    reasons = unselectable.filter(pc.equal(unselectable["split"], "unlabeled"))["excluded"]
    leaks = pc.sum(pc.equal(reasons, "leak"), min_count=0).as_py()
    require(
        pool,
        f"Iteration {source.number} has no pool image to select"
        + (f" ({leaks:,} are copies of labelled, val or test images)" if leaks else "")
        + ". Add unlabelled images with `nslabels add FOLDER`, then run `nslabels infer`.",
    )

    with connect() as db:
        views = Views(db, images, selecting=True)
        views.create("pool", f"SELECT * EXCLUDE (true_label) FROM ({views.labels([source])})")
        db.register("unselectable", unselectable.select(["id"]))
        sql = script.candidates(predicate, source.images, images.count)
        with explained("The predicate"):
            if predicate is not None:
                _check_predicate(db, views, predicate)
            db.execute(sql)
        count = db.execute("SELECT sum(n) FROM histogram").fetchall()[0][0]
        if not count:
            raise NslabelsError(_nothing_passed(db, predicate, source.number))

        shares = estimate_shares(db, images, labels, classes) if balance else np.empty(0)
        quota = np.rint(shares * count).clip(1).astype(int).tolist() if balance == "auto" else balance
        balancing = script.balance(quota, max_repeat)
        db.execute(balancing)
        sql += balancing
        table = summary.by_class(classes, db.table("quotas").to_arrow_table())
        totals = {name: pc.sum(table[name]).as_py() for name in ("images", "samples")}

        if predicate is not None and count == pool:
            reporter.note(f"The predicate removed nothing: all {pool:,} pool images pass it.")
        if waiting := images.count - len(unselectable) - pool:
            reporter.note(f"{waiting:,} pool images have no label in iteration {source.number}.")
        for text in summary.remarks(table, images.class_counts()):
            reporter.note(text)
        if isinstance(balance, int):
            for text in summary.forced_balance(shares[table["candidates"].to_numpy() > 0]):
                reporter.note(text)

        manifest = None
        if not dry_run:
            rows = db.sql(f"""
                SELECT id, {views.class_list(source.classes)}[label_id + 1] AS label, conf, repeats, 1 AS weight
                FROM (FROM selected ORDER BY id)""").to_arrow_reader(tables.FRAGMENT_ROWS)
            manifest = manifests.save(
                opened,
                rows,
                iteration=source.number,
                labels_version=labels.table.version,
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
        pool=pool,
        leaks=leaks,
        copies=len(reasons) - leaks,
        candidates=count,
        classes=table,
        sql=sql,
        notes=reporter.notes,
        **totals,
    )


def _check_predicate(db: Connection, views: Views, predicate: str) -> None:
    # Parsing it alone proves that it is one expression, which can't reach outside its brackets.
    code = re.sub(r"'[^']*'", "''", str(duckdb.SQLExpression(predicate)))
    require(
        not re.search(r"\b(random|gen_random_uuid|uuid(v\d)?)\"?\(", code),
        "A random predicate would give other rows each time. For a sample, use one like `hash(id) % 10 = 0`.",
    )
    define_relations(views, predicate)
    try:
        kind = db.sql(f"SELECT (\n{predicate}\n) FROM pool").types[0]
    except duckdb.BinderException as error:
        require(
            '"true_label"' not in str(error),
            "A predicate can't see true_label: a selection must not use the answers. Inspect it with `nslabels sql`.",
        )
        raise
    require(
        kind == "BOOLEAN",
        f"The predicate must be a condition, such as `conf > 0.3`; `{predicate}` is a {kind}.",
    )


def _nothing_passed(db: Connection, predicate: str | None, iteration: int) -> str:
    found = db.execute(
        "SELECT quantile_cont(conf, ?) FROM pool ANTI JOIN unselectable USING (id)",
        [list(_QUANTILES.values())],
    ).fetchall()[0][0]
    quantiles = ", ".join(f"{name} {value:.3f}" for name, value in zip(_QUANTILES, found, strict=True))
    return (
        f"No pool image of iteration {iteration} satisfies `{predicate}`, so no manifest was written. "
        f"Loosen the predicate. The pool's confidence quantiles: {quantiles}."
    )
