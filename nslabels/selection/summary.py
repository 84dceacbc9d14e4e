"""What a selection holds, class by class, and what in it deserves a second look."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nslabels.errors import listing
from nslabels.stats import wilson_interval
from nslabels.store.connection import Connection, array
from nslabels.store.images import Images

HEAVY_REPEATS = 10
_COLLAPSED_SHARE = 0.9
_LONG_TAIL = 4


def by_class(classes: list[str], quotas: pa.Table) -> pa.Table:
    """One row for every class, empty ones too, from the selection's `quotas` table."""
    candidates, samples = np.zeros((2, len(classes)), np.int64)
    candidates[quotas["label_id"].to_numpy()] = quotas["n"].to_numpy()
    samples[quotas["label_id"].to_numpy()] = quotas["quota"].to_numpy()
    return pa.table(
        {
            "label": classes,
            "candidates": candidates,
            "images": np.minimum(candidates, samples),
            "samples": samples,
            "max_repeats": -(-samples // candidates.clip(1)),
        }
    )


def remarks(summary: pa.Table, predicted: NDArray[np.float64] | None, labeled: Counter[str]) -> Iterator[str]:
    """`predicted` is the teacher's own shares, where the candidates' are not."""
    names = np.array(summary["label"].to_pylist(), object)
    candidates, repeats = summary["candidates"].to_numpy(), summary["max_repeats"].to_numpy()
    if len(empty := names[candidates == 0]):
        yield f"{len(empty):,} of {len(names):,} classes have no candidate: {listing(empty, 25)}."
    if len(heavy := np.flatnonzero(repeats > HEAVY_REPEATS)):
        worst = listing((f"{names[c]} (x{repeats[c]:,})" for c in heavy[np.argsort(-repeats[heavy], stable=True)]), 10)
        yield f"{len(heavy):,} classes are heavily repeated: {worst}. --max-repeat caps that."

    # The fewest classes that hold nearly all candidates, against what the labelled images lead one to expect.
    subject, candidates = ("candidates", candidates) if predicted is None else ("teacher's labels", predicted)
    order = np.argsort(-candidates, stable=True)
    held = candidates[order].cumsum() / candidates.sum()
    top = order[: np.searchsorted(held, _COLLAPSED_SHARE) + 1]
    expected = sum(labeled[name] for name in names[top]) / labeled.total() if labeled else 1
    if expected <= held[len(top) - 1] / 1.8:
        yield (
            f"{held[len(top) - 1]:.0%} of the {subject} are in {len(top):,} of {len(names):,} classes "
            f"({listing(names[top], 5)}), which have {expected:.0%} of the labelled images. "
            "Unless the pool really is like that, the teacher has collapsed."
        )


def forced_balance(shares: NDArray[np.float64]) -> Iterator[str]:
    """A warning, if equal quotas go against a long-tailed pool. `shares` are those of the classes with candidates."""
    ordered, fifth = np.sort(shares), max(1, len(shares) // 5)
    if (ratio := ordered[-fifth:].sum() / max(ordered[:fifth].sum(), 1e-9)) > _LONG_TAIL:
        yield (
            f"The pool looks long-tailed: its common classes are about {ratio:,.0f} times its rare ones. "
            "Forcing equal shares on such a pool tends to make the student worse; --balance auto does not."
        )


THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def with_precision(db: Connection, images: Images, source: str, summary: pa.Table, predicate: str | None) -> pa.Table:
    """The per-class `summary` of the selection that `db` has just made, with each class's precision on val."""
    db.register("_val", images.with_labels("val"))
    # A class that is cut to its most confident images is judged on val images at least as confident.
    found = db.sql(f"""
        WITH floors AS (SELECT label_id, last_conf AS least FROM cuts JOIN quotas USING (label_id) WHERE base = 0)
        SELECT label_id, count(*) AS n, count_if(label = true_label)::BIGINT AS hits
        FROM (SELECT id, label, label_id, conf FROM {source} WHERE (\n{predicate or "true"}\n))
        JOIN _val USING (id) LEFT JOIN floors USING (label_id)
        WHERE conf >= coalesce(least, 0) GROUP BY ALL""").fetchnumpy()
    counts, hits = (np.bincount(found["label_id"], found[name], len(summary)).astype(int) for name in ("n", "hits"))
    return _extended(summary, hits, counts)


def by_threshold(db: Connection, source: str, pool_size: int) -> pa.Table:
    """What `conf > threshold` alone would keep of the pool, and its precision. Call after `with_precision`."""
    # Stored confidences are float32, as a threshold typed in a predicate becomes.
    passed = f"len([t FOR t IN {array(THRESHOLDS)}::FLOAT[] IF conf > t])"
    pool = db.sql(f"SELECT {passed} AS k, count(*) AS n FROM {source} ANTI JOIN unselectable USING (id) GROUP BY 1")
    val = db.sql(f"""
        SELECT {passed} AS k, count(*) AS n, count_if(label = true_label)::BIGINT AS hits
        FROM {source} JOIN _val USING (id) GROUP BY ALL""").fetchnumpy()

    def above(rows: dict[str, np.ndarray], name: str) -> np.ndarray:
        return np.bincount(rows["k"], rows[name], len(THRESHOLDS) + 1)[::-1].cumsum()[::-1][1:].astype(int)

    kept = above(pool.fetchnumpy(), "n")
    curve = pa.table({"threshold": THRESHOLDS, "candidates": kept, "coverage": kept / pool_size})
    return _extended(curve, above(val, "hits"), above(val, "n"))


def _extended(table: pa.Table, hits: np.ndarray, counts: np.ndarray) -> pa.Table:
    low, high = np.array([wilson_interval(h, max(n, 1)) for h, n in zip(hits, counts, strict=True)]).T
    table = table.append_column("val_images", pa.array(counts))
    for name, values in {"precision": hits / counts.clip(1), "low": low, "high": high}.items():
        table = table.append_column(name, pa.array(values, mask=counts == 0))
    return table
