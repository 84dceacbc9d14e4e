"""`drift`: how the labels change from one iteration to another."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from nslabels.errors import NslabelsError
from nslabels.notebook import NotebookDisplay
from nslabels.options.inspection import DriftOptions
from nslabels.relations.drift import Variation, define_drift
from nslabels.relations.views import Views
from nslabels.store import Store, tables
from nslabels.store.connection import connect, define
from nslabels.store.images import Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration
from nslabels.threads import cores, map_ahead

RESTLESS = 20
_MAX_COMPARED, _SAMPLE = 1_000_000, 50_000  # images, for the mean total variation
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
    opened = Store.open(options.store)
    newest = opened.iteration(options.b)
    with connect() as db, ThreadPoolExecutor(1) as beside:
        views = Views(db, Images(opened))
        define_truth(views)
        if options.a is None:
            return trend(views)
        # DuckDB joins by position on one core, which leaves room for this.
        variation = beside.submit(_mean_variation, opened, opened.iteration(options.a), newest)
        if (result := between(views, opened.iteration(options.a), newest)) is None:
            raise NslabelsError(f"Iterations {options.a} and {newest.number} have no image in common.")
        tv, tv_images = variation.result()
        return replace(result, tv=tv, tv_images=tv_images)


def define_truth(views: Views) -> None:
    """`_truth`: a pool's folder names count as true labels only where they are classes."""
    store = views.store
    names = {
        name for key in {iteration.classes for iteration in store.complete_iterations()} for name in store.classes(key)
    }
    # Lance tests these for null several times faster than DuckDB could be handed them.
    columns = ["id", "split", "true_label", "human_label", "rejected"]
    labelled = views.images.table.scanner(columns, "true_label IS NOT NULL OR human_label IS NOT NULL")
    views.db.register("_labelled_images", labelled.to_reader())
    views.db.execute(f"""
        CREATE TABLE _truth AS SELECT id, coalesce(human_label, true_label) AS truth, split FROM _labelled_images
        WHERE rejected IS NOT TRUE AND truth IN (SELECT unnest({define(views.db, "known", sorted(names))}))""")


def _judged(views: Views, iterations: list[Iteration]) -> str:
    """The labels whose truth is known. That is mostly val, so its range of ids spares reading the pool's."""
    low, high = views.db.execute("SELECT coalesce(min(id), 1), coalesce(max(id), 0) FROM _truth").fetchall()[0]
    scans = (f"FROM {views.scan(iteration)} WHERE id BETWEEN {low} AND {high}" for iteration in iterations)
    return f"(FROM ({' UNION ALL '.join(scans)}) JOIN _truth USING (id))"


def trend(views: Views) -> Trend:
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
        FROM {_judged(views, iterations)} RIGHT JOIN sizes USING (iteration) GROUP BY ALL ORDER BY 1""")
    teachers = pa.array([iteration.teacher for iteration in iterations])
    table = rows.to_arrow_table().add_column(1, "teacher", teachers)
    return Trend(iterations=table, restless=_restless(views, iterations[-1]))


def between(views: Views, a: Iteration, b: Iteration) -> Drift | None:
    """Without the total variation. None if they have no image in common."""
    db = views.db
    define_drift(views)
    db.execute(f"""
        CREATE TABLE _pairs AS
        WITH counted AS (
            SELECT label_id_a, label_id_b, count(*) AS images, sum(conf_a) AS conf_a, sum(conf_b) AS conf_b
            FROM _side_by_side({a.number}, {b.number}) GROUP BY ALL
        ), judged AS (
            SELECT x.label_id AS label_id_a, y.label_id AS label_id_b, count(*) AS known,
                   count(*) FILTER (x.label <> y.label AND y.label = x.truth) AS fixed,
                   count(*) FILTER (x.label <> y.label AND x.label = x.truth) AS broke
            FROM {_judged(views, [a])} x JOIN {_judged(views, [b])} y USING (id) GROUP BY ALL
        )
        SELECT {views.class_list(a.classes)}[label_id_a + 1] AS label_a,
               {views.class_list(b.classes)}[label_id_b + 1] AS label_b, images, conf_a, conf_b,
               coalesce(known, 0) AS known, coalesce(fixed, 0) AS fixed, coalesce(broke, 0) AS broke
        FROM counted LEFT JOIN judged USING (label_id_a, label_id_b)""")
    (totals,) = (
        db.sql("""
        SELECT sum(images)::BIGINT AS images, sum(if(label_a <> label_b, images, 0))::BIGINT AS flipped,
               sum(conf_a) / sum(images) AS conf_a, sum(conf_b) / sum(images) AS conf_b,
               sum(known)::BIGINT AS known, sum(fixed)::BIGINT AS fixed, sum(broke)::BIGINT AS broke
        FROM _pairs p""")
        .to_arrow_table()
        .to_pylist()
    )
    shared = totals["images"]
    if not shared:
        return None
    flows = db.sql("""
        SELECT label_a, label_b, images, fixed, broke FROM _pairs WHERE label_a <> label_b
        ORDER BY images DESC, label_a, label_b""")
    return Drift(
        a=a.number,
        b=b.number,
        only_in_a=a.images - shared,
        only_in_b=b.images - shared,
        flip_rate=totals["flipped"] / shared,
        flows=flows.to_arrow_table(),
        classes=db.sql(_CLASSES).to_arrow_table(),
        restless=_restless(views, b),
        **totals,
    )


def _mean_variation(store: Store, a: Iteration, b: Iteration) -> tuple[float | None, int]:
    """The mean, and how many images it is over. The soft labels are most of a table, so a large one is sampled."""
    first, second = open_labels(store, a), open_labels(store, b)
    by_id = None if a.id_digest == b.id_digest else tables.ById(first)
    variation, columns = Variation(store.classes(a.classes), store.classes(b.classes)), ["top_ids", "top_probs"]
    fewer = min(a.images, b.images)
    count = b.images if fewer <= _MAX_COMPARED else _SAMPLE * b.images // fewer
    size = max(1, _VALUES_AT_ONCE // max(a.top_k, b.top_k))

    def distances(start: int) -> np.ndarray:
        rows = ours = np.arange(start, min(start + size, count)) * b.images // count
        if by_id:
            rows = by_id.positions(tables.take(second, ours, ["id"])["id"].to_numpy())
            rows, ours = rows[rows >= 0], ours[rows >= 0]
        if not len(rows):
            return np.empty(0)
        x, y = tables.take(first, rows, columns), tables.take(second, ours, columns)
        return variation(*((tables.matrix(side[0]), tables.matrix(side[1])) for side in (x, y)))

    found = np.concatenate(list(map_ahead(distances, range(0, count, size), min(cores(), 8))))
    return float(found.mean()) if len(found) else None, len(found)


# A change earns a word if it is large for the class, and three times what chance would give.
_CLASSES = """
WITH a AS (SELECT label_a AS label, sum(images)::BIGINT AS n, sum(conf_a) / sum(images) AS conf
           FROM _pairs GROUP BY ALL),
     b AS (SELECT label_b AS label, sum(images)::BIGINT AS n, sum(conf_b) / sum(images) AS conf
           FROM _pairs GROUP BY ALL)
SELECT label, coalesce(a.n, 0) AS images_a, coalesce(b.n, 0) AS images_b, images_b - images_a AS change,
       a.conf AS conf_a, b.conf AS conf_b,
       CASE WHEN abs(change) < 3 * sqrt(images_a + images_b) THEN NULL
            WHEN images_b <= images_a / 4 THEN 'collapsed'
            WHEN images_b <= images_a / 1.5 THEN 'shrank'
            WHEN images_b >= images_a * 1.5 THEN 'grew' END AS trend
FROM a FULL JOIN b USING (label) ORDER BY abs(change) DESC, label
"""


def _restless(views: Views, iteration: Iteration) -> pa.Table:
    third = iteration.previous and views.store.catalog.get(Iteration, iteration.previous).previous
    rows = views.db.sql(f"""
        SELECT id, label, conf, flips FROM {views.scan(iteration)} WHERE {"flips > 1" if third else "false"}
        ORDER BY flips DESC, conf, id LIMIT {RESTLESS}""").to_arrow_table()
    return rows.add_column(1, "path", views.images.paths(rows["id"].to_numpy()) if len(rows) else rows["label"])
