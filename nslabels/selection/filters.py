"""The SQL of the rules beyond one predicate. Each makes a view of the one before, which the next rule reads."""

from nslabels.errors import NslabelsError
from nslabels.store.connection import array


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
