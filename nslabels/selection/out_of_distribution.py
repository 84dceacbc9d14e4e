"""Telling whether a pool has many out-of-distribution ("foreign") images, and which they are."""

import math

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.relations.predicates import NO_DISTANCES
from nslabels.relations.views import Views
from nslabels.selection.distance import USUAL_QUANTILE
from nslabels.store.connection import Connection
from nslabels.store.images import Images
from nslabels.store.records import Iteration

_MIN_VAL = 30
_MIN_SHARE = 0.15  # of the pool: fewer foreign images do less harm than losing the hardest true ones
_MAX_SHARE = 0.75  # above this, it is the pool itself that is another domain


def find_foreign(views: Views, iteration: Iteration, reporter: Reporter) -> tuple[str, pa.ChunkedArray | None]:
    """Return the SQL that lists the foreign images, and their ids: neither, if none should be left out."""
    db = views.db
    earlier = [each for each in views.store.complete_iterations() if each.number <= iteration.number]
    measured = next((each for each in reversed(earlier) if each.distances), None)
    require(measured, NO_DISTANCES)
    assert measured is not None
    labels = views.scan(measured)
    db.register("_scorable", views.images.with_labels("val"))
    db.register("_barred", views.images.unselectable)
    quantile = f"quantile_cont(distance, {USUAL_QUANTILE})"
    query = f"SELECT count(distance), {quantile} FROM {labels} SEMI JOIN _scorable USING (id)"
    examples, limit = db.execute(query).fetchall()[0]
    few_val = examples < _MIN_VAL
    if few_val:
        examples = len(Images(views.store, measured.images_version).labeled())
        limit = measured.usual_distance
    if limit is None:
        reporter.note("There are too few val and labelled images to tell which pool images are foreign.")
        return "", None

    pool = f"{labels} ANTI JOIN _barred USING (id)"
    share = _share_beyond(db, pool, limit)
    if share > _MAX_SHARE:
        reporter.note(
            f"{share:.0%} of the pool is unlike the labelled images. That is too much to leave out, so none is."
        )
    if not max(_MIN_SHARE, _share_by_chance(examples)) < share <= _MAX_SHARE:
        return "", None
    # A limit from few examples may cut into the true images. The gap between them and the foreign ones does not.
    if few_val and (gap := _otsu_threshold(db, pool)) > limit and (beyond := _share_beyond(db, pool, gap)) > _MIN_SHARE:
        limit = gap
        share = beyond
    condition = f"distance > {limit:.6g}"
    reporter.note(
        f"{share:.0%} of the pool is unlike the labelled images, and is left out as foreign. "
        f"See it with `nslabels show '{condition}' --iteration {measured.number}`."
    )
    sql = f"""\
-- These count as unselectable: they are further from the labelled images than 95% of held-out ones are.
CREATE TABLE foreign_images AS SELECT id FROM {labels} WHERE {condition};

"""
    db.execute(sql)
    return sql, db.table("foreign_images").to_arrow_table()["id"]


def _share_beyond(db: Connection, pool: str, limit: float) -> float:
    return float(db.execute(f"SELECT avg((distance > {limit:.6g})::INT) FROM {pool}").fetchall()[0][0] or 0)


def _otsu_threshold(db: Connection, pool: str) -> float:
    """Return the distance that best splits the pool in two, by Otsu's method on the logarithms of its percentiles."""
    query = f"SELECT quantile_cont(distance, {(np.arange(1, 100) / 100).tolist()}) FROM {pool}"
    logs = np.log(np.clip(db.execute(query).fetchall()[0][0], 1e-6, None))
    between = [cut * (len(logs) - cut) * (logs[cut:].mean() - logs[:cut].mean()) ** 2 for cut in range(1, len(logs))]
    best = int(np.argmax(between))
    return float(np.exp(logs[best : best + 2].mean()))


def _share_by_chance(examples: int) -> float:
    """Return how much of a pool with no foreign image may lie beyond a limit that came from this many examples.

    The share beyond an order statistic has a beta distribution. About 1 draw of examples in 40 gives more than this.
    """
    mean = ((1 - USUAL_QUANTILE) * (examples - 1) + 1) / (examples + 1)
    return mean + 2.5 * math.sqrt(mean * (1 - mean) / (examples + 2))
