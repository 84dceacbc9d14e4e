"""What a selection holds class by class, how precise it is on val, and what in it deserves a warning."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from nslabels.errors import counted, listing
from nslabels.selection.balance import Cuts
from nslabels.selection.pool import Pool
from nslabels.selection.priors import Priors
from nslabels.stats import wilson_interval
from nslabels.store.connection import Connection, Relation, array, register

THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_HEAVY_REPEATS = 10
# A teacher has collapsed if this share of its labels is in classes that have this many times less of the labelled set.
_COLLAPSED_SHARE = 0.9
_COLLAPSED_RATIO = 1.8
_LONG_TAIL_RATIO = 4  # of the commonest fifth of the classes to the rarest


def by_class(classes: list[str], cuts: Cuts) -> pa.Table:
    """Return one row for every class, empty ones too."""
    return pa.table(
        {
            "label": classes,
            "candidates": cuts.candidates,
            "images": np.minimum(cuts.candidates, cuts.samples),
            "samples": cuts.samples,
            "max_repeats": -(-cuts.samples // cuts.candidates.clip(1)),  # rounded up
        }
    )


def class_warnings(summary: pa.Table) -> Iterator[str]:
    """Name the classes of a `by_class` table that are empty or heavily repeated."""
    names = np.array(summary["label"].to_pylist(), object)
    repeats = summary["max_repeats"].to_numpy()
    if len(empty := names[summary["candidates"].to_numpy() == 0]):
        yield f"{len(empty):,} of {len(names):,} classes have no candidate: {listing(empty, 25)}."
    if len(heavy := np.flatnonzero(repeats > _HEAVY_REPEATS)):
        worst = listing(f"{names[c]} (x{repeats[c]:,})" for c in heavy[np.argsort(-repeats[heavy], stable=True)])
        yield f"{counted(len(heavy), 'class', 'are')} heavily repeated: {worst}. --max-repeat caps that."


def collapse_warning(classes: list[str], priors: Priors, subject: str, labeled: Counter[str]) -> Iterator[str]:
    """Warn if nearly all of the `subject`, whose shares are `priors`, are in classes that few labelled images have."""
    order = np.argsort(-priors, stable=True)
    cumulative = priors[order].cumsum()
    top = [classes[label_id] for label_id in order[: np.searchsorted(cumulative, _COLLAPSED_SHARE) + 1]]
    share = cumulative[len(top) - 1]
    expected = sum(labeled[name] for name in top) / labeled.total() if labeled else 1
    if expected <= share / _COLLAPSED_RATIO:
        yield (
            f"{share:.0%} of the {subject} are in {len(top):,} of {len(classes):,} classes "
            f"({listing(top, 5)}), which have {expected:.0%} of the labelled images. "
            "Unless the pool really is like that, the teacher has collapsed."
        )


def long_tail_warning(priors: Priors) -> Iterator[str]:
    """Warn if equal quotas go against a long-tailed pool. `priors` are those of the classes with candidates."""
    ordered = np.sort(priors)
    fifth = max(1, len(priors) // 5)
    ratio = ordered[-fifth:].sum() / max(ordered[:fifth].sum(), 1e-9)
    if ratio > _LONG_TAIL_RATIO:
        yield (
            f"The pool looks long-tailed: its common classes are about {ratio:,.0f} times its rare ones. "
            "Forcing equal shares on such a pool tends to make the student worse; --balance auto does not."
        )


def with_precision(
    db: Connection, summary: pa.Table, labels: Relation, val: Relation, predicate: str | None, cuts: Cuts
) -> pa.Table:
    """Add each class's precision to a `by_class` table, from the `val` images whose `labels` would be selected."""
    # A class that is cut to its most confident images is judged on val images at least as confident.
    floors = pa.table({"label_id": np.arange(len(summary)), "min_conf": cuts.last_conf * (cuts.base == 0)})
    rows = db.sql(f"""
        SELECT label_id, count(*) AS n, count_if(label = true_label)::BIGINT AS correct
        FROM (SELECT id, label, label_id, conf FROM {labels} WHERE (\n{predicate or "true"}\n))
        JOIN {val} USING (id) JOIN {register(db, "_floors", floors)} USING (label_id)
        WHERE conf >= min_conf GROUP BY ALL""").fetchnumpy()
    counts = np.bincount(rows["label_id"], rows["n"], len(summary)).astype(int)
    correct = np.bincount(rows["label_id"], rows["correct"], len(summary)).astype(int)
    return _with_precision_columns(summary, correct, counts)


def by_threshold(db: Connection, pool: Pool, labels: Relation, val: Relation) -> pa.Table:
    """Return what `conf > threshold` alone would keep of the pool, and its precision on `val`.

    `labels` are the teacher's own: a person's label says nothing about how confident the teacher is.
    """
    # Stored confidences are float32, as a threshold typed in a predicate becomes.
    passed = f"len([t FOR t IN {array(THRESHOLDS)}::FLOAT[] IF conf > t]) AS passed"
    in_pool = db.sql(f"""
        SELECT {passed}, count(*) AS n FROM {labels} ANTI JOIN {pool.unselectable} USING (id)
        GROUP BY ALL""").fetchnumpy()
    in_val = db.sql(f"""
        SELECT {passed}, count(*) AS n, count_if(label = true_label)::BIGINT AS correct
        FROM {labels} JOIN {val} USING (id) GROUP BY ALL""").fetchnumpy()

    def above_each(rows: dict[str, np.ndarray], column: str) -> np.ndarray:
        by_passed = np.bincount(rows["passed"], rows[column], len(THRESHOLDS) + 1)
        return (by_passed.sum() - by_passed.cumsum()[:-1]).astype(int)

    kept = above_each(in_pool, "n")
    curve = pa.table({"threshold": THRESHOLDS, "candidates": kept, "coverage": kept / pool.size})
    return _with_precision_columns(curve, above_each(in_val, "correct"), above_each(in_val, "n"))


def _with_precision_columns(table: pa.Table, correct: np.ndarray, counts: np.ndarray) -> pa.Table:
    low, high = np.array([wilson_interval(*pair) for pair in zip(correct, counts.clip(1), strict=True)]).T
    table = table.append_column("val_images", pa.array(counts))
    for name, values in {"precision": correct / counts.clip(1), "low": low, "high": high}.items():
        table = table.append_column(name, pa.array(values, mask=counts == 0))
    return table
