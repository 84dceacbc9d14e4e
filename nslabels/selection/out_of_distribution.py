"""`--in-domain`: leaving a pool's out-of-distribution ("foreign") images out of a selection, if it has many."""

import numpy as np
import pyarrow as pa

from nslabels.errors import NslabelsError
from nslabels.progress import Reporter
from nslabels.relations.predicates import NO_DISTANCES
from nslabels.relations.views import Views
from nslabels.selection.distance import foreign_limit
from nslabels.store.connection import register
from nslabels.store.images import Images
from nslabels.store.records import Iteration

_QUANTILES = 1000  # of the pool's distances, which stand for them all


def find_foreign(views: Views, iteration: Iteration, reporter: Reporter) -> tuple[str, pa.ChunkedArray | None]:
    """Return the SQL that lists the foreign images, and their ids: neither, if none should be left out."""
    db = views.db
    earlier = [each for each in views.store.complete_iterations() if each.number <= iteration.number]
    measured = next((each for each in reversed(earlier) if each.distances), None)
    if measured is None:
        raise NslabelsError(NO_DISTANCES)
    labels = views.scan(measured)
    scorable = register(db, "_scorable", views.images.with_labels("val"))
    barred = register(db, "_barred", views.images.unselectable)
    val = db.sql(f"SELECT distance FROM {labels} SEMI JOIN {scorable} USING (id) WHERE distance IS NOT NULL")
    levels = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES).tolist()
    pool = db.sql(f"SELECT quantile_disc(distance, {levels}) FROM {labels} ANTI JOIN {barred} USING (id)")
    limit = foreign_limit(
        np.array(pool.fetchall()[0][0] or []),
        val.fetchnumpy()["distance"],
        measured.usual_distance,
        len(Images(views.store, measured.images_version).labeled()),
    )
    if limit is None:
        reporter.note("There are too few val and labelled images to tell which pool images are out of distribution.")
        return "", None
    unlike = f"{limit.share:.0%} of the pool is unlike the labelled images"
    if limit.too_many:
        reporter.note(f"{unlike}. That is too much to leave out, so none is.")
    if not limit.applies:
        return "", None

    condition = f"distance > {limit.distance:.6g}"
    reporter.note(
        f"{unlike}, and is left out as out of distribution. "
        f"See it with `nslabels show '{condition}' --iteration {measured.number}`."
    )
    sql = f"""\
-- These count as unselectable: they are further from the labelled images than 95% of held-out ones are.
CREATE TABLE foreign_images AS SELECT id FROM {labels} WHERE {condition};

"""
    db.execute(sql)
    return sql, db.table("foreign_images").to_arrow_table()["id"]
