"""How precise a selection would be, going by the val images that pass the same tests."""

import numpy as np
import pyarrow as pa

from nslabels.comparison import proportion
from nslabels.relations.session import Connection, array
from nslabels.store.images import Images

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
    low, high = np.array([proportion(h, max(n, 1)) for h, n in zip(hits, counts, strict=True)]).T
    table = table.append_column("val_images", pa.array(counts))
    for name, values in {"precision": hits / counts.clip(1), "low": low, "high": high}.items():
        table = table.append_column(name, pa.array(values, mask=counts == 0))
    return table
