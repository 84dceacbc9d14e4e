"""`show`: the images that satisfy a predicate."""

from nslabels.errors import require
from nslabels.inspection import contact_sheet, gallery
from nslabels.options.inspection import ShowOptions
from nslabels.progress import Reporter
from nslabels.relations.predicates import NO_DISTANCES, check_predicate
from nslabels.relations.sandbox import sandbox
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.connection import register
from nslabels.store.images import GONE, Images

# Each order's SQL, and its words in a title. Those that look for mistakes put what people have corrected last.
_ORDERS = {
    "sample": ("hash(id)", ""),
    "surest": ("conf DESC", ", the surest first"),
    "doubtful": ("{corrected}, conf", ", the most doubtful first"),
    "flips": ("{corrected}, flips DESC, conf", ", the most flipped first"),
    "distance": ("{corrected}, distance DESC", ", the most distant first"),
}


def show(options: ShowOptions) -> contact_sheet.Sheet:
    """Make a contact sheet, with each image's label, confidence and history."""
    store = Store.open(options.store)
    destination = gallery.check_destination(options.out, contact_sheet.SUFFIXES)
    iteration = store.iteration(options.iteration)
    require(iteration.distances or options.order != "distance", NO_DISTANCES)
    images = Images(store)
    order, order_words = _ORDERS[options.order]
    with sandbox(images, "The predicate") as db:
        views = Views(db, images, options.predicate)
        labels = views.create("shown", views.labels([iteration]))
        check_predicate(views, options.predicate, labels, iteration)
        gone = register(db, "_gone", images.read([], f"split = '{GONE}'"))
        if "{corrected}" in order:
            corrected = register(db, "_corrected", gallery.read_corrections(images).select(["id"]))
            order = order.format(corrected=f"id IN (FROM {corrected})")
        matching = f"FROM (FROM {labels} WHERE (\n{options.predicate}\n)) ANTI JOIN {gone} USING (id)"
        matches = db.execute(f"SELECT count(*) {matching}").fetchall()[0][0]
        rows = db.sql(f"""
            SELECT id, label, conf, prev_label, flips, distance {matching}
            ORDER BY {order}, id LIMIT {options.limit}""").to_arrow_table()
    require(matches, f"No image of iteration {iteration.number} satisfies `{options.predicate}`.")
    badges = None
    if options.order == "distance":
        badges = ["" if value is None else f"distance {value:.3f}" for value in rows["distance"].to_pylist()]
    rows = rows.add_column(1, "path", images.paths(rows["id"].to_numpy()))
    title = ("All images" if options.predicate == "true" else options.predicate) + order_words
    reporter = Reporter(options.progress)
    return contact_sheet.make_sheet(images, iteration, rows, badges, title, matches, destination, reporter)
