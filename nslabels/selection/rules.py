"""The SQL of the rules beyond one predicate. Each makes a view of the one before, which the next rule reads."""

import numpy as np

from nslabels.errors import NslabelsError, require
from nslabels.relations.session import Connection, array

_LEAST_VAL = 20  # images above a threshold, for their precision to mean anything


class NothingSelected(NslabelsError):
    """No pool image passes."""


def aligned(factors: list[float], classes: str) -> str:
    """`classes` is the SQL expression for the class list."""
    return f"""\
-- Each class's probability is multiplied by its factor, within the mass that the top classes share.
SET VARIABLE factors = {array(factors)}::DOUBLE[];
CREATE VIEW aligned AS
SELECT * EXCLUDE (scaled, best) REPLACE (
    top_ids[best] AS label_id, {classes}[top_ids[best] + 1] AS label,
    least(1, scaled[best] / list_sum(scaled) * list_sum(top_probs))::FLOAT AS conf
) FROM (
    SELECT *, list_transform(top_probs, lambda p, i: p * getvariable('factors')[top_ids[i] + 1]) AS scaled,
           list_position(scaled, list_max(scaled)) AS best
    FROM pool
);

"""


def adaptive(source: str) -> str:
    return f"""\
-- A class's threshold is the pool's mean confidence, lowered as far as the class has less mass than the largest.
CREATE TABLE thresholds AS
SELECT c, (SELECT avg(conf) FROM {source} ANTI JOIN unselectable USING (id)) * sum(p) / max(sum(p)) OVER () AS least
FROM (SELECT unnest(top_ids) AS c, unnest(top_probs) AS p FROM {source} ANTI JOIN unselectable USING (id))
GROUP BY c;
CREATE VIEW adapted AS SELECT s.* FROM {source} s JOIN thresholds ON label_id = c WHERE conf >= least::FLOAT;

"""


def precise(db: Connection, source: str, predicate: str | None, target: float) -> str:
    """Needs the relation `_val`."""
    rows = db.sql(f"""
        SELECT conf, count(*) AS n, count_if(label = true_label)::BIGINT AS hits
        FROM (SELECT id, label, conf FROM {source} WHERE (\n{predicate or "true"}\n)) JOIN _val USING (id)
        GROUP BY conf ORDER BY conf DESC""").fetchnumpy()
    counts = rows["n"].cumsum()
    require(
        rows["n"].sum() >= _LEAST_VAL,
        f"--target-precision needs {_LEAST_VAL} val images that this iteration has labelled and the predicate passes.",
    )
    # One more mistake than was seen, since the threshold is picked on these same images.
    precision = np.where(counts >= _LEAST_VAL, rows["hits"].cumsum() / (counts + 1), 0)
    if precision.max() < target:
        raise NothingSelected(
            f"No threshold can be shown to reach a precision of {target:.1%} on val, so no manifest was written. "
            f"The best is {precision.max():.1%}: lower --target-precision."
        )
    last = np.flatnonzero(precision >= target)[-1]
    return f"""\
-- The lowest threshold that has the precision asked for, on the {counts[last]:,} val images above it.
CREATE VIEW precise AS FROM {source} WHERE conf >= {float(rows["conf"][last])!r}::DOUBLE;

"""
