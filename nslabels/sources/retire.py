"""`retire`: take images out of the pool."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from nslabels.errors import require
from nslabels.options.base import Location
from nslabels.options.decisions import RetireOptions
from nslabels.relations.predicates import check_predicate
from nslabels.relations.sandbox import sandbox
from nslabels.relations.views import Views
from nslabels.store import Store, decisions, is_unicode
from nslabels.store.connection import define
from nslabels.store.images import Images
from nslabels.store.revision import Revision, revise


@dataclass(frozen=True, kw_only=True)
class Retired:
    retired: int
    dry_run: bool
    batch: int | None  # for `undo`


def retire(options: RetireOptions) -> Retired:
    """Stop labelling and selecting some pool images, and their copies. No file or stored label is deleted."""
    store = Store.open(options.store)
    rows = matching_images(Images(store), options.paths, options.where, "split = 'unlabeled'")
    require(
        len(rows), "No pool image matches, so nothing was retired. See the paths with `nslabels sql 'FROM images'`."
    )
    batch = None
    if not options.dry_run:
        retirements = decisions.new(decisions.RETIRE, rows)
        batch = revise(store, lambda _: Revision(decided=[retirements], command="retire")).batch
    return Retired(retired=len(rows), dry_run=options.dry_run, batch=batch)


def matching_images(images: Images, paths: Sequence[Location], where: str | None, among: str) -> pa.Table:
    """Return `id`, `hash`, `split` and `excluded` of the images that are at or below `paths` and meet `where`.

    `among` is our own condition on `images`.
    """
    conditions = [f"({among})"]
    with sandbox(images, "The condition") as db:
        views = Views(db, images, where or "")
        if where is not None:
            check_predicate(views, where, "images")
            conditions.append(f"(\n{where}\n)")
        if paths:
            spellings = [form for path in paths for form in (os.fspath(path).rstrip("/"), os.path.realpath(path))]
            places = define(db, "paths", [form for form in spellings if form and is_unicode(form)])
            within = "path = p OR starts_with(path, p || '/') OR starts_with(path, p || '#')"
            conditions.append(f"len([p FOR p IN {places} IF {within}]) > 0")
        query = f"SELECT id, hash, split, excluded FROM images WHERE {' AND '.join(conditions)} ORDER BY id"
        return db.sql(query).to_arrow_table()
