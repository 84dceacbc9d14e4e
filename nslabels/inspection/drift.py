"""`drift`: how the labels change from one iteration to another."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from nslabels.errors import NslabelsError
from nslabels.notebook import NotebookDisplay
from nslabels.options.inspection import DriftOptions
from nslabels.relations.drift import TotalVariation, define_drift, top_k
from nslabels.relations.views import Views
from nslabels.store import Store, tables
from nslabels.store.connection import Connection, Relation, connect, define, register
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration
from nslabels.threads import cores, map_ahead

_MAX_FLIPPED = 20
# With more images than the first, the mean total variation is over a sample of the second.
_MAX_COMPARED = 1_000_000
_SAMPLE = 50_000
_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Drift(NotebookDisplay):
    """Iteration `b` against `a`, on the images that both hold. Classes are matched by name."""

    a: int
    b: int
    images: int
    only_in_a: int
    only_in_b: int
    flipped: int
    flip_rate: float
    conf_a: float  # means
    conf_b: float
    tv: float | None = None
    tv_images: int = 0  # that the mean total variation is over: all, or of more than a million an even sample
    known: int  # images whose true label is known
    fixed: int  # of those, wrong in a and right in b
    broke: int
    flows: pa.Table  # label_a, label_b, images, fixed, broke: the largest first
    classes: pa.Table  # label, images_a, images_b, change, conf_a, conf_b, trend: the most changed first
    restless: pa.Table  # id, path, label, conf, flips: the images that have flipped most, and more than once


@dataclass(frozen=True, kw_only=True)
class Trend(NotebookDisplay):
    """Each iteration against the one before."""

    iterations: pa.Table  # iteration, teacher, images, classes, conf, flip_rate, known, accuracy, fixed, broke
    restless: pa.Table


def drift(options: DriftOptions) -> Drift | Trend:
    """Compare two iterations or, with no arguments, follow the trend over all."""
    store = Store.open(options.store)
    b = store.iteration(options.b)
    with connect() as db, ThreadPoolExecutor(1) as background:
        views = Views(db, Images(store))
        truth = define_truth(views)
        if options.a is None:
            return trend(views, truth)
        a = store.iteration(options.a)
        # DuckDB joins by position on one core, which leaves room for this.
        variation = background.submit(_mean_total_variation, store, a, b)
        result = between(views, truth, a, b)
        if result is None:
            raise NslabelsError(f"Iterations {a.number} and {b.number} have no image in common.")
        tv, tv_images = variation.result()
        return replace(result, tv=tv, tv_images=tv_images)


def define_truth(views: Views) -> Relation:
    """Define `id`, `truth` and `split` for the images whose class is known.

    A pool's folder names count as true labels only where they are classes.
    """
    store = views.store
    keys = {iteration.classes for iteration in store.complete_iterations()}
    classes = define(views.db, "known_classes", sorted({name for key in keys for name in store.classes(key)}))
    # Lance tests these for null several times faster than DuckDB could be handed them.
    columns = ["id", "split", "true_label", "human_label", "rejected"]
    scanner = views.images.table.scanner(columns, "true_label IS NOT NULL OR human_label IS NOT NULL")
    labelled = register(views.db, "_labelled_images", scanner.to_reader())
    views.db.execute(f"""
        CREATE TABLE _truth AS SELECT id, coalesce(human_label, true_label) AS truth, split FROM {labelled}
        WHERE rejected IS NOT TRUE AND truth IN (SELECT unnest({classes}))""")
    return Relation("_truth")


def trend(views: Views, truth: Relation) -> Trend:
    """Summarise every iteration against the one before it."""
    iterations = views.store.complete_iterations()
    by_class = " UNION ALL ".join(
        f"""SELECT {iteration.number} AS iteration, count(*) AS n, sum(conf) AS conf, count(prev_label_id) AS followed,
                   count_if({views.flipped(iteration)}) AS flipped
            FROM {views.stored(iteration)} GROUP BY label_id"""
        for iteration in iterations
    )
    rows = views.db.sql(f"""
        WITH sizes AS (
            SELECT iteration, sum(n)::BIGINT AS images, count(*) AS classes, sum(conf) / sum(n) AS conf,
                   sum(flipped) / nullif(sum(followed), 0) AS flip_rate
            FROM ({by_class}) GROUP BY ALL
        )
        SELECT sizes.*, count(truth) AS known, avg((label = truth)::INT) AS accuracy,
               count(*) FILTER (label = truth AND prev_label <> truth) AS fixed,
               count(*) FILTER (label <> truth AND prev_label = truth) AS broke
        FROM {_with_truth(views, truth, iterations)} RIGHT JOIN sizes USING (iteration) GROUP BY ALL ORDER BY 1""")
    teachers = pa.array([iteration.teacher for iteration in iterations])
    table = rows.to_arrow_table().add_column(1, "teacher", teachers)
    return Trend(iterations=table, restless=_most_flipped(views, iterations[-1]))


def between(views: Views, truth: Relation, a: Iteration, b: Iteration) -> Drift | None:
    """Compare two iterations, leaving out the total variation. Return None if they have no image in common."""
    db = views.db
    pairs = _define_class_pairs(views, truth, a, b)
    totals = db.sql(f"""
        SELECT sum(images)::BIGINT AS images, sum(if(label_a <> label_b, images, 0))::BIGINT AS flipped,
               sum(conf_a) / sum(images) AS conf_a, sum(conf_b) / sum(images) AS conf_b,
               sum(known)::BIGINT AS known, sum(fixed)::BIGINT AS fixed, sum(broke)::BIGINT AS broke
        FROM {pairs}""").to_arrow_table()
    total = totals.to_pylist()[0]
    if not total["images"]:
        return None
    flows = db.sql(f"""
        SELECT label_a, label_b, images, fixed, broke FROM {pairs} WHERE label_a <> label_b
        ORDER BY images DESC, label_a, label_b""")
    return Drift(
        a=a.number,
        b=b.number,
        only_in_a=a.images - total["images"],
        only_in_b=b.images - total["images"],
        flip_rate=total["flipped"] / total["images"],
        flows=flows.to_arrow_table(),
        classes=_class_changes(db, pairs),
        restless=_most_flipped(views, b),
        **total,
    )


def _with_truth(views: Views, truth: Relation, iterations: list[Iteration]) -> str:
    """Return a subquery for the labels whose truth is known."""
    # Those are mostly val, so their range of ids spares reading the pool's.
    low, high = views.db.execute(f"SELECT coalesce(min(id), 1), coalesce(max(id), 0) FROM {truth}").fetchall()[0]
    scans = (f"FROM {views.scan(iteration)} WHERE id BETWEEN {low} AND {high}" for iteration in iterations)
    return f"(FROM ({' UNION ALL '.join(scans)}) JOIN {truth} USING (id))"


def _define_class_pairs(views: Views, truth: Relation, a: Iteration, b: Iteration) -> Relation:
    """Define a table with a row for each class in `a` and class in `b` that some image has: its counts and sums."""
    side_by_side = define_drift(views)
    views.db.execute(f"""
        CREATE TABLE _class_pairs AS
        WITH counted AS (
            SELECT label_id_a, label_id_b, count(*) AS images, sum(conf_a) AS conf_a, sum(conf_b) AS conf_b
            FROM {side_by_side}({a.number}, {b.number}) GROUP BY ALL
        ), judged AS (
            SELECT x.label_id AS label_id_a, y.label_id AS label_id_b, count(*) AS known,
                   count(*) FILTER (x.label <> y.label AND y.label = x.truth) AS fixed,
                   count(*) FILTER (x.label <> y.label AND x.label = x.truth) AS broke
            FROM {_with_truth(views, truth, [a])} x JOIN {_with_truth(views, truth, [b])} y USING (id) GROUP BY ALL
        )
        SELECT {views.class_list(a.classes)}[label_id_a + 1] AS label_a,
               {views.class_list(b.classes)}[label_id_b + 1] AS label_b, images, conf_a, conf_b,
               coalesce(known, 0) AS known, coalesce(fixed, 0) AS fixed, coalesce(broke, 0) AS broke
        FROM counted LEFT JOIN judged USING (label_id_a, label_id_b)""")
    return Relation("_class_pairs")


def _class_changes(db: Connection, pairs: Relation) -> pa.Table:
    # A change gets a `trend` if it is large for the class, and three times what chance would give.
    return db.sql(f"""
        WITH a AS (SELECT label_a AS label, sum(images)::BIGINT AS n, sum(conf_a) / sum(images) AS conf
                   FROM {pairs} GROUP BY ALL),
             b AS (SELECT label_b AS label, sum(images)::BIGINT AS n, sum(conf_b) / sum(images) AS conf
                   FROM {pairs} GROUP BY ALL)
        SELECT label, coalesce(a.n, 0) AS images_a, coalesce(b.n, 0) AS images_b, images_b - images_a AS change,
               a.conf AS conf_a, b.conf AS conf_b,
               CASE WHEN abs(change) < 3 * sqrt(images_a + images_b) THEN NULL
                    WHEN images_b <= images_a / 4 THEN 'collapsed'
                    WHEN images_b <= images_a / 1.5 THEN 'shrank'
                    WHEN images_b >= images_a * 1.5 THEN 'grew' END AS trend
        FROM a FULL JOIN b USING (label) ORDER BY abs(change) DESC, label""").to_arrow_table()


def _most_flipped(views: Views, iteration: Iteration) -> pa.Table:
    # Two flips take three iterations, so before the third there is nothing to scan for.
    is_third = iteration.previous and views.store.catalog.get(Iteration, iteration.previous).previous
    rows = views.db.sql(f"""
        SELECT id, label, conf, flips FROM {views.scan(iteration)} WHERE {"flips > 1" if is_third else "false"}
        ORDER BY flips DESC, conf, id LIMIT {_MAX_FLIPPED}""").to_arrow_table()
    paths = views.images.paths(rows["id"].to_numpy()) if len(rows) else pa.array([], pa.string())
    return rows.add_column(1, "path", paths)


def _mean_total_variation(store: Store, a: Iteration, b: Iteration) -> tuple[float | None, int]:
    """Return the mean, and how many images it is over. Soft labels are most of a table, so a large one is sampled."""
    labels_a = open_labels(store, a)
    labels_b = open_labels(store, b)
    if a.id_digest == b.id_digest:
        rows_a = rows_b = _sample_rows(b.images)
    else:
        rows_a, rows_b = _sample_shared_rows(labels_a, labels_b)
    if not len(rows_b):
        return None, 0
    measure = TotalVariation(store.classes(a.classes), store.classes(b.classes))
    batch_size = max(1, _VALUES_AT_ONCE // max(a.top_k, b.top_k))

    def distances(start: int) -> np.ndarray:
        x = tables.take(labels_a, rows_a[start : start + batch_size], ["top_ids", "top_probs"])
        y = tables.take(labels_b, rows_b[start : start + batch_size], ["top_ids", "top_probs"])
        return measure(top_k(*x.columns), top_k(*y.columns))

    values = np.concatenate(list(map_ahead(distances, range(0, len(rows_b), batch_size), min(cores(), 8))))
    return float(values.mean()), len(values)


def _sample_rows(count: int) -> tables.Ids:
    """Return all of `count` row numbers or, of too many, an even sample."""
    return np.arange(count) if count <= _MAX_COMPARED else np.arange(_SAMPLE) * count // _SAMPLE


def _sample_shared_rows(labels_a: tables.Table, labels_b: tables.Table) -> tuple[tables.Ids, tables.Ids]:
    """Return the row numbers, in each table, of a sample of the images that both hold."""
    by_id = tables.ById(labels_a)
    batches = labels_b.to_batches(["id"], batch_size=tables.SCAN_ROWS, scan_in_order=True)
    shared = np.concatenate([by_id.positions(batch["id"].to_numpy()) >= 0 for batch in batches])
    rows_b = np.flatnonzero(shared)[_sample_rows(int(shared.sum()))]
    return by_id.positions(tables.take(labels_b, rows_b, ["id"])["id"].to_numpy()), rows_b
