"""The `drift(a, b)` relation: two iterations side by side, for the images that both hold."""

from collections.abc import Callable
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
from nslabels.store.records import Iteration

TopK = tuple[NDArray[Any], NDArray[Any]]  # ids and probabilities, each (n, k)

# Classes are named after the join, so that a filter on `flipped` comes first.
_PAIR = """
    SELECT x.id, getvariable('classes_' || {class_keys}[a])[x.label_id + 1] AS label_a,
           getvariable('classes_' || {class_keys}[b])[y.label_id + 1] AS label_b, x.conf AS conf_a, y.conf AS conf_b,
           if({class_keys}[a] = {class_keys}[b], x.label_id <> y.label_id, label_a <> label_b) AS flipped,
           _total_variation(x.iteration, x.top_ids, x.top_probs, y.iteration, y.top_ids, y.top_probs) AS tv,
           x.label_id AS label_id_a, y.label_id AS label_id_b
    FROM query_table(_iteration(a)) x {join} query_table(_iteration(b)) y {on}"""


def define_drift(views: Views) -> str:
    """Define `drift(a, b)`. Return the name of a macro like it, with `label_id_a` and `label_id_b` and no `path`."""
    db = views.db
    store = views.store
    iterations = {iteration.number: iteration for iteration in store.complete_iterations()}

    @cache
    def measure(a: int, b: int) -> TotalVariation:
        return TotalVariation(store.classes(iterations[a].classes), store.classes(iterations[b].classes))

    def total_variation(a: Any, ids_a: Any, probs_a: Any, b: Any, ids_b: Any, probs_b: Any) -> pa.Array:
        return pa.array(measure(a[0].as_py(), b[0].as_py())(top_k(ids_a, probs_a), top_k(ids_b, probs_b)))

    side: list[Any] = [sqltypes.INTEGER, db.list_type(sqltypes.INTEGER), db.list_type(sqltypes.FLOAT)]
    db.create_function("_total_variation", total_variation, side * 2, sqltypes.DOUBLE, type=PythonUDFType.ARROW)

    def by_number(variable: str, value: Callable[[Iteration], str]) -> str:
        numbers = range(1, max(iterations, default=0) + 1)
        return define(db, variable, [value(iterations[n]) if n in iterations else "" for n in numbers])

    relations = by_number("label_relations", views.scan)
    digests = by_number("id_digests", lambda iteration: iteration.id_digest)
    class_keys = by_number("class_keys", lambda iteration: iteration.classes)
    known = listing(iterations) or "none yet; run `nslabels infer`"
    problem = f"'There is no complete iteration ' || n || {literal(f'. The store has: {known}.')}"
    by_position = _PAIR.format(join="POSITIONAL JOIN", on="", class_keys=class_keys)
    by_id = _PAIR.format(join="JOIN", on="ON x.id = y.id", class_keys=class_keys)
    # The digests are constants, so the planner keeps one branch. By position is many times faster.
    db.execute(f"""
        CREATE MACRO _iteration(n) AS if(list_contains({array(iterations)}, n), {relations}[n], error({problem}));
        CREATE MACRO _side_by_side(a, b) AS TABLE
            FROM ({by_position}) WHERE {digests}[a] = {digests}[b]
            UNION ALL FROM ({by_id}) WHERE {digests}[a] <> {digests}[b];
        CREATE MACRO drift(a, b) AS TABLE
            {views.with_path("SELECT * EXCLUDE (label_id_a, label_id_b) FROM _side_by_side(a, b)")}""")
    return "_side_by_side"


def top_k(top_ids: pa.ChunkedArray, top_probs: pa.ChunkedArray) -> TopK:
    return tables.matrix(top_ids), tables.matrix(top_probs)


class TotalVariation:
    """The total variation between top-k labels with classes matched by name, without rebuilding whole distributions."""

    def __init__(self, classes_a: list[str], classes_b: list[str]) -> None:
        union = list(dict.fromkeys(classes_a + classes_b))
        self._size_a = len(classes_a)
        self._size_b = len(classes_b)
        self._shared = len(classes_a) + len(classes_b) - len(union)
        self._b_in_union = class_index_map(classes_b, union)
        self._in_a = class_index_map(union, classes_a) >= 0
        self._in_b = class_index_map(union, classes_b) >= 0

    def __call__(self, a: TopK, b: TopK) -> NDArray[np.float64]:
        probs_a = a[1].astype(np.float64)
        probs_b = b[1].astype(np.float64)
        rest_a = rest_share(probs_a, self._size_a)
        rest_b = rest_share(probs_b, self._size_b)
        # The distance if every class had just its side's rest share...
        flat = self._shared * abs(rest_a - rest_b)
        flat += (self._size_a - self._shared) * rest_a + (self._size_b - self._shared) * rest_b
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
