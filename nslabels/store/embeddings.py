"""An iteration's table of the teacher's features, one unit vector for each image."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.store import Store, tables
from nslabels.store.records import Iteration

INDEXED_FROM = 10_000  # rows: fewer are searched exactly in a few milliseconds


def table_name(iteration: Iteration) -> str:
    return f"embeddings_{iteration.number}"


def append(store: Store, iteration: Iteration, ids: tables.Ids, vectors: NDArray[np.float32]) -> None:
    """Add the images that the table lacks: a resumed run offers some again."""
    uri = store.uri(table_name(iteration))
    table = tables.find(uri)
    first = np.unique(ids, return_index=True)[1]
    new = first if table is None else first[tables.ById(table).positions(ids[first]) < 0]
    if len(new):
        column = pa.FixedSizeListArray.from_arrays(vectors[new].ravel(), vectors.shape[1])
        tables.append(uri, pa.table({"id": ids[new], "vector": column}), table, merge=False)


def build_index(store: Store, iteration: Iteration) -> None:
    table = tables.find(store.uri(table_name(iteration)))
    if table is not None and (rows := table.count_rows()) >= INDEXED_FROM:
        table.create_index("vector", "IVF_SQ", metric="cosine", num_partitions=int(rows**0.5 / 4), replace=True)
