"""`similar`: the images nearest to one, by the teacher's features."""

import os
from typing import Any

import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.inspection import contact_sheet, gallery
from nslabels.options.inspection import SimilarOptions
from nslabels.progress import Reporter
from nslabels.relations.views import Views
from nslabels.store import Store, embeddings, tables
from nslabels.store.connection import connect
from nslabels.store.images import GONE, Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

_PROBES, _REFINE = 32, 4  # partitions searched, and how many times more matches are ranked again exactly


def similar(options: SimilarOptions) -> contact_sheet.Sheet:
    """Find an image's nearest neighbours in every split, by cosine distance. It needs `infer --embeddings`."""
    import lancedb  # slow to import

    opened, destination = Store.open(options.store), gallery.check_destination(options.out, contact_sheet.SUFFIXES)
    having = [other for other in opened.complete_iterations() if other.embeddings]
    source = having[-1] if having and options.iteration is None else opened.iteration(options.iteration)
    require(source.embeddings, f"Iteration {source.number} has no embeddings. Run `nslabels infer --embeddings`.")
    images, name = Images(opened), str(options.image) if isinstance(options.image, int) else os.fspath(options.image)
    database = lancedb.connect(opened.path, storage_options=fs.lance_options(opened.path))
    table: Any = database.open_table(embeddings.table_name(source))
    own, vector = _vector(images, source, table.to_lance(), name)

    search = table.search(vector).distance_type("cosine").nprobes(_PROBES).refine_factor(_REFINE)
    unwanted = [*images.ids(f"split = '{GONE}'").tolist(), *own]
    if unwanted:
        search = search.where(f"id NOT IN ({', '.join(map(str, unwanted))})", prefilter=True)
    found = search.select(["id", "_distance"]).limit(options.limit).to_arrow()
    ids, distances = found["id"].to_numpy(), found["_distance"].to_numpy().clip(0)
    labels = tables.ById(open_labels(opened, source)).take(ids, ["label_id", "conf"])
    details = images.by_id.take(ids, ["split", "true_label"])
    rows = pa.table(
        {
            "id": ids,
            "path": images.paths(ids),
            "distance": distances,
            "split": details["split"],
            "label": pa.array(opened.classes(source.classes)).take(labels["label_id"]),
            "conf": labels["conf"],
            "true_label": details["true_label"],
        }
    )
    badges = [f"distance {value:.3f}" for value in distances]
    title = f"Nearest to {name}"
    return contact_sheet.make_sheet(
        images, source, rows, badges, title, table.count_rows(), destination, Reporter(options.progress)
    )


def _vector(images: Images, iteration: Iteration, table: tables.Table, name: str) -> tuple[list[int], np.ndarray]:
    """The image's id, if it is in the store, and its features."""
    with connect() as db:
        Views(db, images)
        number = int(name) if name.isdecimal() and len(name) < 19 and not os.path.exists(name) else None
        spellings = [name, os.path.abspath(name), os.path.realpath(name)]
        query = "SELECT id FROM images WHERE id = ? OR path IN (?, ?, ?) LIMIT 1"
        own = [image for (image,) in db.execute(query, [number, *spellings]).fetchall()]
    vectors = tables.ById(table).take(np.array(own, np.int64), ["vector"])["vector"].drop_null()
    if len(vectors):
        return own, vectors[0].values.to_numpy()
    if not os.path.isfile(name):
        raise NslabelsError(f"{name} is neither a file nor an image that iteration {iteration.number} has embedded.")
    from nslabels.vision.embeddings import features_of

    return own, features_of(images.store, iteration, name)
