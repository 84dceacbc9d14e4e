"""`show`: the images that satisfy a predicate."""

from typing import Literal

from nslabels.errors import listing, require
from nslabels.fs import Location
from nslabels.inspection import contact_sheet, gallery
from nslabels.progress import Callback, Reporter
from nslabels.relations.predicates import NO_DISTANCES, check_predicate
from nslabels.relations.sql import explained
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.connection import connect
from nslabels.store.images import GONE, Images

Order = Literal["sample", "surest", "doubtful", "flips", "distance"]
_ORDERS = {
    "sample": "hash(id)",
    "surest": "conf DESC",
    "doubtful": "conf",
    "flips": "flips DESC, conf",
    "distance": "distance DESC",
}


def show(
    predicate: str = "true",
    *,
    order: Order = "sample",
    limit: int = 100,
    iteration: int | None = None,
    out: Location | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> contact_sheet.Sheet:
    """Make a contact sheet, with each image's label, confidence and history.

    Args:
        predicate: A SQL condition on the columns of `labels`, true labels included.
        order: Which matches come first: a fixed random `sample`, the `surest`, the most `doubtful`, those with the
            most `flips`, or those at the greatest `distance` from the labelled images.
        limit: How many to show.
        iteration: Whose labels to go by. Default: the newest complete iteration.
        out: An .html or .png file to write. In the HTML, corrections can be marked and saved.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(order in _ORDERS, f"--order must be one of {listing(_ORDERS)}, not {order}.")
    contact_sheet.check_limit(limit)
    opened, destination = Store.open(store), gallery.check_destination(out, contact_sheet.SUFFIXES)
    source, images = opened.iteration(iteration), Images(opened)
    with connect() as db, explained("The predicate"):
        views = Views(db, images, predicate)
        views.create("shown", views.labels([source]))
        check_predicate(views, predicate, "shown", source)
        db.register("_gone", images.read([], f"split = '{GONE}'"))
        matching = f"FROM (FROM shown WHERE (\n{predicate}\n)) ANTI JOIN _gone USING (id)"
        matches = db.execute(f"SELECT count(*) {matching}").fetchall()[0][0]
        columns = "id, label, conf, prev_label, flips, distance"
        rows = db.sql(f"SELECT {columns} {matching} ORDER BY {_ORDERS[order]}, id LIMIT {int(limit)}").to_arrow_table()
    require(matches, f"No image of iteration {source.number} satisfies `{predicate}`.")
    badges = None
    if order == "distance":
        require(source.distances, NO_DISTANCES)
        badges = [f"distance {value:.3f}" for value in rows["distance"].to_pylist()]
    rows = rows.add_column(1, "path", images.paths(rows["id"].to_numpy()))
    return contact_sheet.make_sheet(images, source, rows, badges, predicate, matches, destination, Reporter(progress))
