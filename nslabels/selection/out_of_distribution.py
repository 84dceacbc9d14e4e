"""Telling whether a pool has many images from another domain, and which they are."""

import pyarrow as pa

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.relations.predicates import NO_DISTANCES
from nslabels.relations.views import Views
from nslabels.store.records import Iteration

_MIN_VAL = 30
# Of a pool like val, 5% is beyond val's 95th percentile. Above the upper share it is the pool that is another domain.
_MANY, _MOST = 0.15, 0.75


def find_foreign(views: Views, iteration: Iteration, reporter: Reporter) -> tuple[str, pa.ChunkedArray | None]:
    """The SQL that lists the foreign images, and their ids: neither, if none should be left out."""
    db, images = views.db, views.images
    measured = [
        each for each in views.store.complete_iterations() if each.distances and each.number <= iteration.number
    ]
    require(measured, NO_DISTANCES)
    labels = views.scan(measured[-1])
    db.register("_scorable", images.with_labels("val"))
    db.register("_barred", images.unselectable)
    query = f"SELECT count(*), quantile_cont(distance, 0.95) FROM {labels} SEMI JOIN _scorable USING (id)"
    count, limit = db.execute(query).fetchall()[0]
    limit = limit if count >= _MIN_VAL else measured[-1].usual_distance
    if limit is None:
        reporter.note("There are too few val and labelled images to tell which pool images are foreign.")
        return "", None

    condition = f"distance > {limit:.6g}"
    query = f"SELECT avg(({condition})::INT) FROM {labels} ANTI JOIN _barred USING (id)"
    share = db.execute(query).fetchall()[0][0] or 0
    if share > _MOST:
        reporter.note(
            f"{share:.0%} of the pool is unlike the labelled images. That is too much to leave out, so none is."
        )
    if not _MANY < share <= _MOST:
        return "", None
    number = measured[-1].number
    reporter.note(
        f"{share:.0%} of the pool is unlike the labelled images, and is left out as foreign. "
        f"See it with `nslabels show '{condition}' --iteration {number}`."
    )
    sql = f"""\
-- These count as unselectable: they are further from the labelled images than 95% of held-out ones are.
CREATE TABLE foreign_images AS SELECT id FROM {labels} WHERE {condition};

"""
    db.execute(sql)
    return sql, db.table("foreign_images").to_arrow_table()["id"]
