"""`retire`: take images out of the pool."""

import os
from dataclasses import dataclass

from nslabels.errors import require
from nslabels.options.decisions import RetireOptions
from nslabels.relations.predicates import check_predicate
from nslabels.relations.sql import explained
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.connection import connect, define
from nslabels.store.images import RETIRED, Images
from nslabels.store.revision import edit


@dataclass(frozen=True, kw_only=True)
class Retired:
    retired: int
    dry_run: bool


def retire(options: RetireOptions) -> Retired:
    """Stop labelling and selecting some pool images, and their copies. No file or stored label is deleted."""
    images = Images(Store.open(options.store))
    with connect() as db, explained("The condition"):
        views, conditions = Views(db, images, options.where or ""), ["split = 'unlabeled'"]
        if options.where is not None:
            check_predicate(views, options.where, "images")
            conditions.append(f"(\n{options.where}\n)")
        if options.paths:
            spellings = [
                form for path in options.paths for form in (os.fspath(path).rstrip("/"), os.path.realpath(path))
            ]
            within = "path = p OR starts_with(path, p || '/') OR starts_with(path, p || '#')"
            conditions.append(f"len([p FOR p IN {define(db, 'paths', spellings)} IF {within}]) > 0")
        ids = db.sql(f"SELECT id FROM images WHERE {' AND '.join(conditions)}").to_arrow_table()["id"].to_numpy()
    require(len(ids), "No pool image matches, so nothing was retired. See the paths with `nslabels sql 'FROM images'`.")
    if not options.dry_run:
        edit(images, ids, split=RETIRED)
    return Retired(retired=len(ids), dry_run=options.dry_run)
