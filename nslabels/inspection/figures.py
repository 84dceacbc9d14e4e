"""The numbers behind the report's charts and galleries. Each is an aggregate, so none grows with the pool."""

import numpy as np
import pyarrow as pa

from nslabels.inspection.pages import Group, Strip
from nslabels.relations.views import Views
from nslabels.store.records import Iteration

BINS = 20
_THUMBNAILS = 4000  # in all the galleries
_MOST_IN_STRIP = 8


def _pool(views: Views, iteration: Iteration) -> str:
    return f"{views.scan(iteration)} ANTI JOIN _unselectable USING (id)"


def confidences(views: Views, iteration: Iteration) -> np.ndarray:
    """The share of the pool in each of `BINS` equal bins."""
    rows = views.db.sql(f"""
        SELECT least(floor(conf * {BINS}), {BINS - 1})::INT AS bin, count(*) AS n
        FROM {_pool(views, iteration)} GROUP BY ALL""").fetchnumpy()
    counts = np.bincount(rows["bin"], rows["n"], BINS)
    shares: np.ndarray = counts / max(counts.sum(), 1)
    return shares


def reliability(views: Views, iteration: Iteration) -> pa.Table:
    """For val images in ten bins of confidence: their number `n`, mean `conf`, and `hits`."""
    return views.db.sql(f"""
        SELECT count(*) AS n, avg(conf) AS conf, count(*) FILTER (label = truth) AS hits
        FROM {views.scan(iteration)} l JOIN (FROM _truth WHERE split = 'val') USING (id)
        GROUP BY least(floor(l.conf * 10), 9) ORDER BY conf""").to_arrow_table()


def balance(views: Views, iteration: Iteration, selected: bool) -> pa.Table:
    """Each class's `pool` images and, if there is a `_chosen` manifest of this iteration, its `samples`."""
    samples = (
        "SELECT label, sum(repeats)::BIGINT AS n FROM _chosen GROUP BY ALL"
        if selected
        else "SELECT '' AS label, 0 AS n"
    )
    return views.db.sql(f"""
        WITH pool AS (SELECT label_id, count(*) AS n FROM {_pool(views, iteration)} GROUP BY ALL),
             names AS (SELECT unnest(list) AS label, generate_subscripts(list, 1) - 1 AS label_id
                       FROM (SELECT {views.class_list(iteration.classes)} AS list))
        SELECT label, coalesce(pool.n, 0) AS pool, coalesce(chosen.n, 0) AS samples
        FROM names LEFT JOIN pool USING (label_id) LEFT JOIN ({samples}) chosen USING (label)
        ORDER BY 2 DESC, label""").to_arrow_table()


def galleries(views: Views, iteration: Iteration, manifest: int | None) -> tuple[list[Group], int]:
    """A gallery for each class with pool images, and how many such classes are too small to get one."""
    classes = views.store.classes(iteration.classes)
    count = int(np.clip(_THUMBNAILS // (4 * len(classes)), 1, _MOST_IN_STRIP))
    rows = views.db.sql(f"""
        SELECT label_id, count(*) AS n, arg_max(id, conf, {count}) AS surest,
               arg_min(id, margin, {count}) AS borderline,
               arg_max(id, flips + conf::DOUBLE / 2, {count}) FILTER (flips > 0) AS flipped
        FROM {_pool(views, iteration)} GROUP BY ALL ORDER BY n DESC, label_id""").fetchall()
    repeated = {}
    if manifest:
        query = f"""
            SELECT label, arg_max((id, repeats), repeats + conf::DOUBLE / 2, {count})
            FROM _chosen WHERE repeats > 1 GROUP BY ALL"""
        repeated = dict(views.db.sql(query).fetchall())

    groups, shown = [], rows[: _THUMBNAILS // 4]
    for label_id, size, surest, borderline, flipped in sorted(shown, key=lambda row: classes[row[0]]):
        repeats = repeated.get(classes[label_id], [])
        strips = [
            Strip(title="Surest", ids=surest),
            Strip(title="Borderline", ids=borderline),
            Strip(title="Flipped most often", ids=flipped or []),
            Strip(
                title=f"Most repeated in manifest {manifest}",
                ids=[image for image, _ in repeats],
                badges=[f"{times:,} times" for _, times in repeats],
            ),
        ]
        groups.append(Group(title=f"{classes[label_id]} ({size:,})", strips=[strip for strip in strips if strip.ids]))
    return groups, len(rows) - len(shown)
