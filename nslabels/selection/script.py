"""The SQL that selects: it says which images are candidates, and where each class's ranking is cut.

It reads `pool` (one iteration of `labels`), and the tables that `candidates.Candidates` makes as the rows stream by.
"""

from collections.abc import Sequence

from nslabels.relations.session import array


def candidates(source: str, predicate: str | None, weight: str | None) -> str:
    weighed = "" if weight is None else f", (\n    {weight}\n)::FLOAT AS weight"
    return f"""\
-- Of these, the ids in `unselectable` are left out: images that are held out, labelled or copies.
CREATE VIEW candidates AS SELECT id, label_id, conf{weighed} FROM {source} WHERE (
    {predicate or "true"}
);
"""


def quotas(quota: int | Sequence[int] | None, share: float | None, max_repeat: int | None) -> str:
    """Give each class that `share` of its `quota` of samples: one for all, one by label id, or its own count."""
    wanted = "n" if quota is None else str(quota) if isinstance(quota, int) else f"{array(quota)}[label_id + 1]"
    if share:
        wanted = f"ceil({share:.12f} * {wanted})::BIGINT"
    capped = f"least({wanted}, n * {max_repeat})" if max_repeat else wanted
    return f"""
-- Every candidate of a class appears `base` times, and its `extra` most confident once more.
-- `histogram` counts each class's candidates in buckets of rank: the most confident first, then by id.
CREATE TABLE quotas AS
SELECT label_id, n, {capped} AS quota, quota // n AS base, quota % n AS extra
FROM (SELECT label_id, sum(n)::BIGINT AS n FROM histogram GROUP BY ALL);

-- The bucket that holds the last of those extras, and its place there.
CREATE TABLE boundaries AS
SELECT label_id, bucket, (extra - (sum(h.n) OVER (PARTITION BY label_id ORDER BY bucket) - h.n))::BIGINT AS place
FROM histogram h JOIN quotas USING (label_id)
QUALIFY place BETWEEN 1 AND h.n;
"""


CUTS = """
-- Only the candidates in those buckets, `borderline`, need sorting. All up to a class's cut get the extra repeat.
CREATE TABLE cuts AS
SELECT label_id, conf AS last_conf, id AS last_id FROM borderline JOIN boundaries USING (label_id)
QUALIFY row_number() OVER (PARTITION BY label_id ORDER BY conf DESC, id) = place;
"""
