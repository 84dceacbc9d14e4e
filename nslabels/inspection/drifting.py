"""`drift`: how the labels change from one iteration to another."""

from dataclasses import dataclass

import pyarrow as pa

from nslabels.errors import require
from nslabels.inline import Inline
from nslabels.relations.drift import define_drift
from nslabels.relations.session import connect, define
from nslabels.relations.views import Views
from nslabels.store import Location, Store
from nslabels.store.images import Images
from nslabels.store.records import Iteration

RESTLESS = 20


@dataclass(frozen=True, kw_only=True)
class Drift(Inline):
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
    tv: float | None
    known: int  # images whose true label is known
    fixed: int  # of those, wrong in a and right in b
    broke: int
    flows: pa.Table  # label_a, label_b, images, fixed, broke: the largest first
    classes: pa.Table  # label, images_a, images_b, change, conf_a, conf_b, trend: the most changed first
    restless: pa.Table  # id, path, label, conf, flips: the images that have flipped most, and more than once


@dataclass(frozen=True, kw_only=True)
class Trend(Inline):
    """Each iteration against the one before."""

    iterations: pa.Table  # iteration, teacher, images, classes, conf, flip_rate, known, accuracy, fixed, broke
    restless: pa.Table


def drift(a: int | None = None, b: int | None = None, *, store: Location | None = None) -> Drift | Trend:
    """Compare two iterations or, with no arguments, follow the trend over all.

    True labels are those of val, of corrections, and of pool images whose source named one of the classes.

    Args:
        a: The earlier iteration.
        b: The later one. Default: the newest.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
    """
    opened = Store.open(store)
    require(a is not None or b is None, "Give the earlier iteration too.")
    newest = opened.iteration(b)
    with connect() as db:
        views = Views(db, Images(opened))
        define_truth(views)
        return trend(views) if a is None else between(views, opened.iteration(a), newest)


def define_truth(views: Views) -> None:
    """`_truth`: a pool's folder names count as true labels only where they are classes."""
    store = views.store
    names = {
        name for key in {iteration.classes for iteration in store.complete_iterations()} for name in store.classes(key)
    }
    views.create(
        "_truth",
        f"""SELECT id, coalesce(human_label, true_label) AS truth, split FROM _stored_images
            WHERE rejected IS NOT TRUE AND truth IN (SELECT unnest({define(views.db, "known", sorted(names))}))""",
    )


def trend(views: Views) -> Trend:
    iterations = views.store.complete_iterations()
    scans = " UNION ALL ".join(f"FROM {views.scan(iteration)}" for iteration in iterations)
    rows = views.db.sql(f"""
        SELECT iteration, count(*) AS images, count(DISTINCT label_id) AS classes, avg(conf) AS conf,
               avg((label <> prev_label)::INT) AS flip_rate, count(truth) AS known,
               avg((label = truth)::INT) AS accuracy,
               count(*) FILTER (label = truth AND prev_label <> truth) AS fixed,
               count(*) FILTER (label <> truth AND prev_label = truth) AS broke
        FROM ({scans}) LEFT JOIN _truth USING (id) GROUP BY ALL ORDER BY iteration""").to_arrow_table()
    teachers = pa.array([iteration.teacher for iteration in iterations])
    return Trend(iterations=rows.add_column(1, "teacher", teachers), restless=_restless(views, iterations[-1]))


def between(views: Views, a: Iteration, b: Iteration, *, with_tv: bool = True) -> Drift:
    db = views.db
    define_drift(views)
    db.execute(f"""
        CREATE TABLE _pairs AS
        SELECT label_a, label_b, count(*) AS images, sum(conf_a) AS conf_a, sum(conf_b) AS conf_b,
               sum({"tv" if with_tv else "NULL::DOUBLE"}) AS tv, count(truth) AS known,
               count(*) FILTER (flipped AND label_b = truth) AS fixed,
               count(*) FILTER (flipped AND label_a = truth) AS broke
        FROM drift({a.number}, {b.number}) LEFT JOIN _truth USING (id) GROUP BY ALL""")
    (totals,) = (
        db.sql("""
        SELECT sum(images)::BIGINT AS images, sum(if(label_a <> label_b, images, 0))::BIGINT AS flipped,
               sum(conf_a) / sum(images) AS conf_a, sum(conf_b) / sum(images) AS conf_b, sum(tv) / sum(images) AS tv,
               sum(known)::BIGINT AS known, sum(fixed)::BIGINT AS fixed, sum(broke)::BIGINT AS broke
        FROM _pairs p""")
        .to_arrow_table()
        .to_pylist()
    )
    shared = totals["images"]
    require(shared, f"Iterations {a.number} and {b.number} have no image in common.")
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
    rows = views.db.sql(f"""
        SELECT id, label, conf, flips FROM {views.scan(iteration)} WHERE flips > 1
        ORDER BY flips DESC, conf, id LIMIT {RESTLESS}""").to_arrow_table()
    return rows.add_column(1, "path", views.images.paths(rows["id"].to_numpy()))
