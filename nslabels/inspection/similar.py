"""`similar`: the images nearest to one, by the cosine distance between their cached features."""

import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nslabels.errors import require
from nslabels.inspection import contact_sheet, gallery
from nslabels.options.inspection import SimilarOptions
from nslabels.progress import Reporter
from nslabels.relations.views import Views
from nslabels.store import Store, embeddings, features, tables
from nslabels.store.connection import connect
from nslabels.store.features import FINAL, FeatureTable, Matrix
from nslabels.store.images import GONE, Images
from nslabels.store.labels import open_labels
from nslabels.store.records import Iteration

_PROBES = 32  # partitions of an index that are searched
_REFINE = 4  # times as many matches as are wanted are ranked again exactly


@dataclass(frozen=True)
class _Vectors:
    """What to search: a backbone's features, or the embeddings that an iteration of an older store has."""

    table: tables.Table
    column: str
    source: FeatureTable | Iteration


def similar(options: SimilarOptions) -> contact_sheet.Sheet:
    """Find an image's nearest neighbours in every split. Images that lack features are embedded first."""
    store = Store.open(options.store)
    destination = gallery.check_destination(options.out, contact_sheet.SUFFIXES)
    reporter = Reporter(options.progress)
    images = Images(store)
    name = str(options.image) if isinstance(options.image, int) else os.fspath(options.image)
    own = _own_id(images, name)
    require(own or os.path.isfile(name), f"{name} is neither a file nor an image in the store.")
    vectors = _vectors(images, options, reporter)
    vector = _vector_of(images, vectors, own, name)
    ids, distances = nearest(images, vectors.table, vectors.column, vector, own, options.limit)

    iteration = store.iteration(options.iteration) if store.complete_iterations() else None
    details = images.by_id.take(ids, ["split", "true_label"])
    rows = {"id": ids, "path": images.paths(ids), "distance": distances, "split": details["split"]}
    rows |= _labels(store, iteration, ids) | {"true_label": details["true_label"]}
    badges = [f"distance {value:.3f}" for value in distances]
    searched = vectors.table.count_rows()
    return contact_sheet.make_sheet(
        images, iteration, pa.table(rows), badges, f"Nearest to {name}", searched, destination, reporter
    )


def _own_id(images: Images, name: str) -> list[int]:
    """Return the id of the image with this id or path, if the store has one."""
    with connect() as db:
        Views(db, images)
        is_number = name.isdecimal() and len(name) < 19 and not os.path.exists(name)  # 19 digits may overflow
        spellings = [name, os.path.abspath(name), os.path.realpath(name)]
        query = "SELECT id FROM images WHERE id = ? OR path IN (?, ?, ?) LIMIT 1"
        return [image for (image,) in db.execute(query, [int(name) if is_number else None, *spellings]).fetchall()]


def _vectors(images: Images, options: SimilarOptions, reporter: Reporter) -> _Vectors:
    """Return those of `--model`, else of `--iteration`, else the store's newest, else the default backbone's."""
    store = images.store
    cached = features.tables_of(store)
    if options.model:
        cached = [table for table in cached if table.backbone in (options.model, os.path.abspath(options.model))]
    elif options.iteration is not None:
        iteration = store.iteration(options.iteration)
        if iteration.embeddings:
            return _old_embeddings(store, iteration)
        cached = [table for table in cached if table.key == iteration.features]
        require(cached, f"Iteration {iteration.number} has no embeddings. Run `nslabels infer --embeddings`.")
    elif not cached and (having := [each for each in store.complete_iterations() if each.embeddings]):
        return _old_embeddings(store, having[-1])

    table = features.well_filled(cached)[-1] if cached else None
    if table is None or not table.has(images.ids(features.TO_EMBED)).all():
        from nslabels.vision.similar import features_to_search

        table = features_to_search(store, table, options.model, reporter)
    return _Vectors(table.table, FINAL, table)


def _old_embeddings(store: Store, iteration: Iteration) -> _Vectors:
    return _Vectors(tables.get(store.uri(embeddings.table_name(iteration))), embeddings.COLUMN, iteration)


def _vector_of(images: Images, vectors: _Vectors, own: list[int], name: str) -> Matrix:
    stored = tables.ById(vectors.table).take(np.array(own, np.int64), [vectors.column])[vectors.column].drop_null()
    if len(stored):
        return np.asarray(stored[0].values, np.float32)
    from nslabels.vision.similar import features_of_file

    return features_of_file(images, vectors.source, own[0] if own else name)


def nearest(
    images: Images, table: tables.Table, column: str, vector: Matrix, own: list[int], limit: int
) -> tuple[tables.Ids, Matrix]:
    """Return the nearest images but for `own`, and their distances. Lance uses the index, if the table has one."""
    search = {"column": column, "q": vector, "k": limit, "metric": "cosine"}
    if table.has_index:
        search |= {"nprobes": _PROBES, "refine_factor": _REFINE}
    unwanted = [*images.ids(f"split = '{GONE}'").tolist(), *own]
    where = f"id NOT IN ({', '.join(map(str, unwanted))})" if unwanted else None
    found = table.to_table(["id", "_distance"], filter=where, prefilter=True, nearest=search)
    return found["id"].to_numpy(), found["_distance"].to_numpy().clip(0)


def _labels(store: Store, iteration: Iteration | None, ids: tables.Ids) -> dict[str, pa.Array]:
    if iteration is None:
        return {"label": pa.nulls(len(ids), pa.string()), "conf": pa.nulls(len(ids), pa.float32())}
    labels = tables.ById(open_labels(store, iteration)).take(ids, ["label_id", "conf"])
    return {"label": pa.array(store.classes(iteration.classes)).take(labels["label_id"]), "conf": labels["conf"]}
