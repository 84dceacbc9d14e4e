"""The numbers behind the report's charts and galleries. Each is an aggregate, so none grows with the pool."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import pyarrow as pa

from nslabels.inspection.gallery import Group, Strip
from nslabels.options.images import Split
from nslabels.relations.views import Views
from nslabels.stats import Comparison, compare, overall, wilson_interval
from nslabels.store import lineage, predictions
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Model, Run

BINS = 20
_THUMBNAILS = 4000  # in all the galleries
_MAX_IN_STRIP = 8


def _pool(views: Views, iteration: Iteration) -> str:
    return f"{views.scan(iteration)} ANTI JOIN _unselectable USING (id)"


def confidences(views: Views, iteration: Iteration) -> np.ndarray:
    """The share of the pool in each of `BINS` equal bins."""
    rows = views.db.sql(f"""
        SELECT least(floor(conf * {BINS}), {BINS - 1})::INT AS bin, count(*) AS n
        FROM {_pool(views, iteration)} GROUP BY ALL""").fetchnumpy()
    counts = np.bincount(rows["bin"], rows["n"], BINS)
    shares: np.ndarray = counts / max(counts.sum(), 1)
    return shares


def reliability(views: Views, iteration: Iteration) -> pa.Table:
    """For val images in ten bins of confidence: their number `n`, mean `conf`, and `hits`."""
    return views.db.sql(f"""
        SELECT count(*) AS n, avg(conf) AS conf, count(*) FILTER (label = truth) AS hits
        FROM {views.scan(iteration)} l JOIN (FROM _truth WHERE split = 'val') USING (id)
        GROUP BY least(floor(l.conf * 10), 9) ORDER BY conf""").to_arrow_table()


def balance(views: Views, iteration: Iteration, selected: bool) -> pa.Table:
    """Each class's `pool` images and, if there is a `_chosen` manifest of this iteration, its `samples`."""
    samples = (
        "SELECT label, sum(repeats)::BIGINT AS n FROM _chosen GROUP BY ALL"
        if selected
        else "SELECT '' AS label, 0 AS n"
    )
    return views.db.sql(f"""
        WITH pool AS (SELECT label_id, count(*) AS n FROM {_pool(views, iteration)} GROUP BY ALL),
             names AS (SELECT unnest(list) AS label, generate_subscripts(list, 1) - 1 AS label_id
                       FROM (SELECT {views.class_list(iteration.classes)} AS list))
        SELECT label, coalesce(pool.n, 0) AS pool, coalesce(chosen.n, 0) AS samples
        FROM names LEFT JOIN pool USING (label_id) LEFT JOIN ({samples}) chosen USING (label)
        ORDER BY 2 DESC, label""").to_arrow_table()


def galleries(views: Views, iteration: Iteration, manifest: int | None) -> tuple[list[Group], int]:
    """A gallery for each class with pool images, and how many such classes are too small to get one."""
    classes = views.store.classes(iteration.classes)
    count = int(np.clip(_THUMBNAILS // (4 * len(classes)), 1, _MAX_IN_STRIP))
    rows = views.db.sql(f"""
        SELECT label_id, count(*) AS n, arg_max(id, conf, {count}) AS surest,
               arg_min(id, margin, {count}) AS borderline,
               arg_max(id, flips + conf::DOUBLE / 2, {count}) FILTER (flips > 0) AS flipped
        FROM {_pool(views, iteration)} GROUP BY ALL ORDER BY n DESC, label_id""").fetchall()
    repeated = {}
    if manifest:
        query = f"""
            SELECT label, arg_max((id, repeats), repeats + conf::DOUBLE / 2, {count})
            FROM _chosen WHERE repeats > 1 GROUP BY ALL"""
        repeated = dict(views.db.sql(query).fetchall())

    groups, shown = [], rows[: _THUMBNAILS // 4]
    for label_id, size, surest, borderline, flipped in sorted(shown, key=lambda row: classes[row[0]]):
        repeats = repeated.get(classes[label_id], [])
        strips = [
            Strip(title="Surest", ids=surest),
            Strip(title="Borderline", ids=borderline),
            Strip(title="Flipped most often", ids=flipped or []),
            Strip(
                title=f"Most repeated in manifest {manifest}",
                ids=[image for image, _ in repeats],
                badges=[f"{times:,} times" for _, times in repeats],
            ),
        ]
        groups.append(Group(title=f"{classes[label_id]} ({size:,})", strips=[strip for strip in strips if strip.ids]))
    return groups, len(rows) - len(shown)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    split: str
    images: int
    baseline_accuracy: float
    accuracy: float
    comparison: Comparison
    control_accuracy: float | None  # these two if `run` trained a control for the model
    against_control: Comparison | None
    word: str  # of both comparisons together


def verdict(images: Images) -> Verdict | None:
    """The newest model against the first of its teachers or, if a run made it, that run's verdict.

    It is on test if all were scored there, else on val.
    """
    store, catalog = images.store, images.store.catalog
    model, controls = next(reversed(catalog.all(Model)), None), list[Model]()
    teachers = lineage.teaching(store, model)
    if model and (run := catalog.find(Run, model.run or 0)) and run.student:
        model, controls = catalog.get(Model, run.student), [catalog.get(Model, run.control)] if run.control else []
        teachers = lineage.teaching(store, model)
        teachers = [each for each in teachers if each.number >= run.after_iteration] or teachers
    splits: list[Split] = ["test", "val"]
    for teacher, split in product(reversed(teachers), splits):
        assert model is not None
        digests = [teacher.teacher_digest, model.digest, *(control.digest for control in controls)]
        marks = [found for digest in digests if (found := predictions.marked(images, digest, split)) is not None]
        if len(marks) == len(digests) and len(
            shared := reduce(np.intersect1d, (each["id"].to_numpy() for each in marks))
        ):
            old, new, *others = (each["right"].to_numpy()[np.isin(each["id"], shared)] for each in marks)
            pairs = [compare(teacher.teacher, old, model.name, new)]
            pairs += [
                compare(control.name, right, model.name, new) for control, right in zip(controls, others, strict=True)
            ]
            return Verdict(
                split=split,
                images=len(old),
                baseline_accuracy=float(old.mean()),
                accuracy=float(new.mean()),
                comparison=pairs[0],
                control_accuracy=float(others[0].mean()) if others else None,
                against_control=pairs[1] if others else None,
                word=overall(pairs),
            )
    return None


def rounds(images: Images) -> pa.Table:
    """Each stored model's accuracy on val, oldest first: `name`, `accuracy`, `low`, `high`."""
    rows = []
    for model in images.store.catalog.all(Model):
        if (marks := predictions.marked(images, model.digest, "val")) is not None:
            hits = int(marks["right"].to_numpy().sum())
            low, high = wilson_interval(hits, len(marks))
            rows.append({"name": model.name, "accuracy": hits / len(marks), "low": low, "high": high})
    return pa.Table.from_pylist(rows)
