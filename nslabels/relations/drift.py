"""The `drift(a, b)` relation: two iterations side by side, for the images that both hold."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import sqltypes
from duckdb.func import PythonUDFType
from numpy.typing import NDArray

from nslabels.errors import listing
from nslabels.relations.views import Views
from nslabels.store import tables
from nslabels.store.connection import array, define, literal
from nslabels.store.labels import class_index_map, rest_share

# Classes are named after the join, so that a filter on `flipped` comes first.
_PAIR = """
    SELECT x.id, getvariable('classes_' || {lists}[a])[x.label_id + 1] AS label_a,
           getvariable('classes_' || {lists}[b])[y.label_id + 1] AS label_b, x.conf AS conf_a, y.conf AS conf_b,
           if({lists}[a] = {lists}[b], x.label_id <> y.label_id, label_a <> label_b) AS flipped,
           _total_variation(x.iteration, x.top_ids, x.top_probs, y.iteration, y.top_ids, y.top_probs) AS tv,
           x.label_id AS label_id_a, y.label_id AS label_id_b
    FROM query_table(_iteration(a)) x {join} query_table(_iteration(b)) y {on}"""


def define_drift(views: Views) -> None:
    db, store = views.db, views.store
    iterations = {iteration.number: iteration for iteration in store.complete_iterations()}
    for iteration in iterations.values():
        views.scan(iteration)

    @cache
    def variation(a: int, b: int) -> Variation:
        return Variation(store.classes(iterations[a].classes), store.classes(iterations[b].classes))

    def total_variation(a: Any, ids_a: Any, probs_a: Any, b: Any, ids_b: Any, probs_b: Any) -> pa.Array:
        x, y = (tables.matrix(ids_a), tables.matrix(probs_a)), (tables.matrix(ids_b), tables.matrix(probs_b))
        return pa.array(variation(a[0].as_py(), b[0].as_py())(x, y))

    side: list[Any] = [sqltypes.INTEGER, db.list_type(sqltypes.INTEGER), db.list_type(sqltypes.FLOAT)]
    db.create_function("_total_variation", total_variation, side * 2, sqltypes.DOUBLE, type=PythonUDFType.ARROW)

    known = listing(iterations) or "none yet; run `nslabels infer`"
    problem = f"'There is no complete iteration ' || n || {literal(f'. The store has: {known}.')}"
    numbers = range(1, max(iterations, default=0) + 1)
    digests = define(db, "id_digests", [iterations[n].id_digest if n in iterations else "" for n in numbers])
    lists = define(db, "class_keys", [iterations[n].classes if n in iterations else "" for n in numbers])
    # These are constants, so the planner keeps one branch. By position, and by label id, is many times faster.
    pairs = f"""
        FROM ({_PAIR.format(join="POSITIONAL JOIN", on="", lists=lists)}) WHERE {digests}[a] = {digests}[b]
        UNION ALL
        FROM ({_PAIR.format(join="JOIN", on="ON x.id = y.id", lists=lists)}) WHERE {digests}[a] <> {digests}[b]"""
    public = "SELECT * EXCLUDE (label_id_a, label_id_b) FROM _side_by_side(a, b)"
    db.execute(f"""
        CREATE MACRO _iteration(n) AS if(list_contains({array(iterations)}, n), '_labels_' || n, error({problem}));
        CREATE MACRO _side_by_side(a, b) AS TABLE {pairs};
        CREATE MACRO drift(a, b) AS TABLE {views.with_details(public, "id", ["path"])}""")


TopK = tuple[NDArray[Any], NDArray[Any]]  # ids and probabilities, each (n, k)


class Variation:
    """Compares top-k labels under two class lists, matched by name, without rebuilding whole distributions."""

    def __init__(self, classes_a: list[str], classes_b: list[str]) -> None:
        union = list(dict.fromkeys(classes_a + classes_b))
        self._sizes = len(classes_a), len(classes_b)
        self._b_in_union = class_index_map(classes_b, union)
        self._in_a, self._in_b = class_index_map(union, classes_a) >= 0, class_index_map(union, classes_b) >= 0
        self._shared = len(classes_a) + len(classes_b) - len(union)

    def __call__(self, a: TopK, b: TopK) -> NDArray[np.float64]:
        probs_a, probs_b = a[1].astype(np.float64), b[1].astype(np.float64)
        rest_a, rest_b = rest_share(probs_a, self._sizes[0]), rest_share(probs_b, self._sizes[1])
        # The distance if every class had just its side's rest share...
        only_a, only_b = (size - self._shared for size in self._sizes)
        flat = self._shared * abs(rest_a - rest_b) + only_a * rest_a + only_b * rest_b
        # ...corrected for the classes in either top k. Sorting makes neighbours of those that are in both.
        ids = np.hstack([a[0], self._b_in_union[b[0]]])
        order = ids.argsort(1)
        ids = np.take_along_axis(ids, order, 1)
        excess = np.take_along_axis(np.hstack([probs_a - rest_a, rest_b - probs_b]), order, 1)
        twice = ids[:, 1:] == ids[:, :-1]
        excess[:, :-1] += excess[:, 1:] * twice
        excess[:, 1:] *= ~twice
        gap = rest_a * self._in_a[ids] - rest_b * self._in_b[ids]
        distance: NDArray[np.float64] = (flat[:, 0] + (abs(gap + excess) - abs(gap)).sum(1)) / 2
        return distance.clip(0, 1)
