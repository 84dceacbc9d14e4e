"""`show`: the images that satisfy a predicate."""

from nslabels.errors import require
from nslabels.inspection import contact_sheet, gallery
from nslabels.options.inspection import ShowOptions
from nslabels.progress import Reporter
from nslabels.relations.predicates import NO_DISTANCES, check_predicate
from nslabels.relations.sandbox import sandbox
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.images import GONE, Images

_ORDERS = {
    "sample": "hash(id)",
    "surest": "conf DESC",
    "doubtful": "conf",
    "flips": "flips DESC, conf",
    "distance": "distance DESC",
}


def show(options: ShowOptions) -> contact_sheet.Sheet:
    """Make a contact sheet, with each image's label, confidence and history."""
    opened, destination = Store.open(options.store), gallery.check_destination(options.out, contact_sheet.SUFFIXES)
    source, images = opened.iteration(options.iteration), Images(opened)
    with sandbox(images, "The predicate") as db:
        views = Views(db, images, options.predicate)
        views.create("shown", views.labels([source]))
        check_predicate(views, options.predicate, "shown", source)
        db.register("_gone", images.read([], f"split = '{GONE}'"))
        matching = f"FROM (FROM shown WHERE (\n{options.predicate}\n)) ANTI JOIN _gone USING (id)"
        matches = db.execute(f"SELECT count(*) {matching}").fetchall()[0][0]
        columns = "id, label, conf, prev_label, flips, distance"
        rows = db.sql(
            f"SELECT {columns} {matching} ORDER BY {_ORDERS[options.order]}, id LIMIT {int(options.limit)}"
        ).to_arrow_table()
    require(matches, f"No image of iteration {source.number} satisfies `{options.predicate}`.")
    badges = None
    if options.order == "distance":
        require(source.distances, NO_DISTANCES)
        badges = [f"distance {value:.3f}" for value in rows["distance"].to_pylist()]
    rows = rows.add_column(1, "path", images.paths(rows["id"].to_numpy()))
    return contact_sheet.make_sheet(
        images, source, rows, badges, options.predicate, matches, destination, Reporter(options.progress)
    )
