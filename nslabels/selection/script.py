"""The SQL that selects. Run in order, the statements end in a view `selected` and a table `quotas`.

They read `pool` (one iteration of `labels`) and `unselectable` (ids that are held out, labelled or copies).
"""

from collections.abc import Sequence

from nslabels.relations.session import array

_BUCKETS = 256
# Above this many rows, scanning the labels again for each step costs less than holding the candidates.
_MOST_HELD = 100_000_000


def candidates(source: str, predicate: str | None, weight: str | None, rows: int, ids: int) -> str:
    """Filter, and count each class's candidates in buckets of rank. `ids` is above the highest id."""
    weighed = "" if weight is None else f", (\n    {weight}\n)::FLOAT AS weight"
    return f"""\
CREATE {"TABLE" if rows <= _MOST_HELD else "VIEW"} candidates AS
SELECT id, label_id, conf{weighed} FROM (FROM {source} WHERE (
    {predicate or "true"}
)) ANTI JOIN unselectable USING (id);

-- Buckets follow the ranking (most confident first, then by id), and are finest near 1, where teachers pile up.
CREATE MACRO bucket(conf, id) AS CAST(if(
    conf >= 1, id * {_BUCKETS} // {ids}, {_BUCKETS} + floor(sqrt(sqrt(1 - conf::DOUBLE)) * {_BUCKETS})
) AS INTEGER);

CREATE TABLE histogram AS
SELECT label_id, bucket(conf, id) AS bucket, count(*) AS n FROM candidates GROUP BY ALL;
"""


def balance(quota: int | Sequence[int] | None, share: float | None, max_repeat: int | None) -> str:
    """Give each class that `share` of its `quota` of samples: one for all, one by label id, or its own count."""
    wanted = "n" if quota is None else str(quota) if isinstance(quota, int) else f"{array(quota)}[label_id + 1]"
    if share:
        wanted = f"ceil({share:.12f} * {wanted})::BIGINT"
    capped = f"least({wanted}, n * {max_repeat})" if max_repeat else wanted
    quotas = f"""
-- Every candidate of a class appears `base` times, and its `extra` most confident once more.
CREATE TABLE quotas AS
SELECT label_id, n, {capped} AS quota, quota // n AS base, quota % n AS extra
FROM (SELECT label_id, sum(n)::BIGINT AS n FROM histogram GROUP BY ALL);
"""
    return quotas + (_ALL if quota is None and not share else _RANKED)


_ALL = """
CREATE VIEW selected AS SELECT *, 1 AS repeats FROM candidates;
"""

_RANKED = """
-- The last of those extras. Only the bucket that holds it needs sorting.
CREATE TABLE cuts AS
WITH boundaries AS (
    SELECT label_id, bucket, extra - (sum(h.n) OVER (PARTITION BY label_id ORDER BY bucket) - h.n) AS place
    FROM histogram h JOIN quotas USING (label_id)
    QUALIFY place BETWEEN 1 AND h.n
)
SELECT label_id, conf AS last_conf, id AS last_id
FROM (SELECT *, bucket(conf, id) AS bucket FROM candidates) JOIN boundaries USING (label_id, bucket)
QUALIFY row_number() OVER (PARTITION BY label_id ORDER BY conf DESC, id) = place;

CREATE VIEW selected AS
SELECT candidates.*, base + if(conf > last_conf OR (conf = last_conf AND id <= last_id), 1, 0) AS repeats
FROM candidates JOIN (FROM quotas LEFT JOIN cuts USING (label_id)) USING (label_id)
WHERE repeats > 0;
"""
