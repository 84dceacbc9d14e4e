"""`retire`: take images out of the pool."""

import os
from dataclasses import dataclass

from nslabels.errors import require
from nslabels.fs import Location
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


def retire(*paths: Location, where: str | None = None, dry_run: bool = False, store: Location | None = None) -> Retired:
    """Stop labelling and selecting some pool images, and their copies. No file or stored label is deleted.

    Adding their source again leaves them retired, unless that is done with `--as unlabeled`.

    Args:
        paths: Files or folders, or datasets and archives, whose images to retire.
        where: A SQL condition on the columns of `images`. Given with paths, it narrows them.
        dry_run: Count the images, and change nothing.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
    """
    require(paths or where, "Say what to retire: give files or folders, or a condition with --where.")
    images = Images(Store.open(store))
    with connect() as db, explained("The condition"):
        views, conditions = Views(db, images, where or ""), ["split = 'unlabeled'"]
        if where is not None:
            check_predicate(views, where, "images")
            conditions.append(f"(\n{where}\n)")
        if paths:
            spellings = [form for path in paths for form in (os.fspath(path).rstrip("/"), os.path.realpath(path))]
            within = "path = p OR starts_with(path, p || '/') OR starts_with(path, p || '#')"
            conditions.append(f"len([p FOR p IN {define(db, 'paths', spellings)} IF {within}]) > 0")
        ids = db.sql(f"SELECT id FROM images WHERE {' AND '.join(conditions)}").to_arrow_table()["id"].to_numpy()
    require(len(ids), "No pool image matches, so nothing was retired. See the paths with `nslabels sql 'FROM images'`.")
    if not dry_run:
        edit(images, ids, split=RETIRED)
    return Retired(retired=len(ids), dry_run=dry_run)
