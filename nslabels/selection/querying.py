"""`query`: filter and balance an iteration into a manifest."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import listing, require
from nslabels.inline import Inline
from nslabels.progress import Callback, Reporter
from nslabels.relations.predicates import check_number, check_predicate
from nslabels.relations.session import Connection, connect
from nslabels.relations.statement import explained
from nslabels.relations.views import Views
from nslabels.selection import preview, rules, script, shares, summary
from nslabels.selection.domain import find_foreign
from nslabels.selection.pool import Pool, define_pool
from nslabels.selection.shares import Prior
from nslabels.store import Location, Store, manifests, tables
from nslabels.store.images import Images
from nslabels.store.records import Iteration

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
    classes = opened.classes(source.classes)
    destination = None if out is None or dry_run else manifests.check_destination(opened, out)
    require(not align or source.top_k > 1, f"Iteration {source.number} has only top classes, so it can't be aligned.")

    with connect() as db:
        views, relation = Views(db, images, f"{predicate or ''}\n{weight or ''}", selecting=True), "pool"
        sql, foreign = find_foreign(views, source, reporter) if in_domain else ("", None)
        pool = define_pool(views, images, source, foreign, reporter)
        predicted, wanted = _shares(db, images, source, pool, align) if balance or align else (np.empty(0),) * 2
        factors = shares.Sample(pool.labels.table, pool.unselectable, len(classes)).factors(wanted) if align else None

        def execute(statements: str) -> None:
            nonlocal sql
            db.execute(statements)
            sql += statements

        with explained("The predicate" if weight is None else "The predicate or the weight"):
            if predicate is not None:
                check_predicate(views, predicate, "pool", source)
            if weight is not None:
                check_number(views, weight, "pool", source)
            if factors:
                execute(rules.aligned(factors, views.class_list(source.classes)))
                relation = "aligned"
            unfiltered = relation
            if adaptive:
                execute(rules.adaptive(relation))
                relation = "adapted"
            execute(script.candidates(relation, predicate, weight, source.images, images.count))
            if weight is not None:
                _check_weights(db)
        count = db.execute("SELECT sum(n) FROM histogram").fetchall()[0][0]
        if not count:
            raise rules.NothingSelected(_nothing_passed(db, unfiltered, predicate, source.number))

        quota = np.rint(wanted * count).clip(1).astype(int).tolist() if balance == "auto" else balance
        execute(script.balance(quota, top_share, max_repeat))
        table = summary.by_class(classes, db.table("quotas").to_arrow_table())
        totals = {name: pc.sum(table[name]).as_py() for name in ("images", "samples")}

        if predicate is not None and count == pool.size:
            reporter.note(f"The predicate removed nothing: all {pool.size:,} pool images pass it.")
        # Alignment would hide a collapse.
        for text in summary.remarks(table, predicted if align else None, images.class_counts()):
            reporter.note(text)
        if isinstance(balance, int) and align in (None, "auto"):
            for text in summary.forced_balance(wanted[table["candidates"].to_numpy() > 0]):
                reporter.note(text)

        manifest, thresholds = None, None
        if dry_run:
            table = preview.with_precision(db, images, relation, table, predicate)
            thresholds = preview.by_threshold(db, unfiltered, pool.size)
        else:
            rows = db.sql(f"""
                SELECT id, {views.class_list(source.classes)}[label_id + 1] AS label, conf, repeats,
                       {"1" if weight is None else "weight"} AS weight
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
                rules={name: value for name, value in used.items() if value},
                factors=factors,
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
        explained=explain,
        notes=reporter.notes,
        **totals,
    )


def check_options(balance: object, max_repeat: object, align: object, top_share: float | None) -> None:
    require(
        balance in (None, "auto") or (isinstance(balance, int) and 0 < balance <= _MOST_SAMPLES),
        f"--balance must be `auto` or a whole number from 1 to {_MOST_SAMPLES:,}, not {balance}.",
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


def _shares(
    db: Connection, images: Images, iteration: Iteration, pool: Pool, prior: Prior | None
) -> tuple[shares.Shares, shares.Shares]:
    """The shares that the teacher gives the classes, and those that they should have."""
    classes = images.store.classes(iteration.classes)
    found = db.sql("SELECT label_id, count(*) AS n FROM pool ANTI JOIN unselectable USING (id) GROUP BY ALL")
    counts = found.fetchnumpy()
    predicted = np.bincount(counts["label_id"], counts["n"], len(classes)) / pool.size
    if prior == "equal":
        return predicted, np.full(len(classes), 1 / len(classes))
    if prior == "labeled":
        require(images.class_counts(), "--align labeled needs labelled images. Use --align equal or auto.")
        return predicted, shares.labeled_shares(images, classes)
    return predicted, shares.estimate(images, iteration, pool.labels, predicted, pool.unselectable)


def _check_weights(db: Connection) -> None:
    query = "SELECT count_if((weight >= 0 AND isfinite(weight)) IS NOT TRUE), max(weight) FROM candidates"
    bad, most = db.execute(query).fetchall()[0]
    require(not bad, f"--weight is negative, null or not finite for {bad or 0:,} images. Mend the expression.")
    require(most != 0, "--weight is 0 for every image, so a student would learn nothing from them.")


def _nothing_passed(db: Connection, relation: str, predicate: str | None, iteration: int) -> str:
    query = f"SELECT quantile_cont(conf, ?) FROM {relation} ANTI JOIN unselectable USING (id)"
    found = db.execute(query, [list(_QUANTILES.values())]).fetchall()[0][0]
    quantiles = ", ".join(f"{name} {value:.3f}" for name, value in zip(_QUANTILES, found, strict=True))
    return (
        f"No pool image of iteration {iteration} satisfies `{predicate or 'the rules'}`, so no manifest was written. "
        f"Loosen the predicate. The pool's confidence quantiles: {quantiles}."
    )
