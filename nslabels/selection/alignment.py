"""Distribution alignment: rescaling a teacher's labels until the classes have given shares of the pool."""

from nslabels.errors import require
from nslabels.relations.views import Views, may_read
from nslabels.selection.pool import Pool
from nslabels.selection.priors import Priors, ProbabilitySample
from nslabels.selection.script import Script
from nslabels.store.connection import Relation, array
from nslabels.store.labels import class_index_map, open_labels
from nslabels.store.records import Iteration

_HISTORY = ["prev_label", "prev_conf", "flips"]


def align_pool(script: Script, views: Views, pool: Pool, priors: Priors, user_sql: str) -> tuple[Relation, list[float]]:
    """Return the pool's labels aligned to `priors`, and the factor for each class.

    Aligning their history takes a join, so it is done only if `user_sql` may read it.
    """

    def aligned(name: str, labels: Relation, iteration: Iteration, target: Priors) -> tuple[Relation, list[float]]:
        sample = ProbabilitySample(open_labels(views.store, iteration), pool.unselectable_ids, len(target))
        factors = sample.alignment_factors(target)
        return _rescale(script, name, labels, factors, views.class_list(iteration.classes)), factors

    iteration = pool.iteration
    require(iteration.top_k > 1, f"Iteration {iteration.number} has only top classes, so it can't be aligned.")
    labels, factors = aligned("aligned", pool.relation, iteration, priors)
    if iteration.previous is None or not may_read(user_sql, _HISTORY):
        return labels, factors

    before = views.store.catalog.get(Iteration, iteration.previous)
    classes_before = views.store.classes(before.classes)
    previous = None
    if before.complete and before.top_k > 1 and set(classes_before) == set(pool.classes):
        target = priors[class_index_map(classes_before, pool.classes)]
        previous, _ = aligned("aligned_previous", views.scan(before), before, target)
    return _align_history(script, labels, previous), factors


def _rescale(script: Script, name: str, labels: Relation, factors: list[float], class_list: str) -> Relation:
    """Multiply the probabilities by `factors`, in every column that follows from them.

    `class_list` is the SQL expression for the class names.
    """
    return script.view(
        name,
        "Each class's probability is multiplied by its factor, within the mass that the top classes share.",
        f"""
SELECT * EXCLUDE (scaled, best, norm, ranks, probs) REPLACE (
    top_ids[best] AS label_id, {class_list}[top_ids[best] + 1] AS label,
    least(1, scaled[best] * norm)::FLOAT AS conf, (probs[1] - probs[2])::FLOAT AS margin,
    abs(entropy + {_sum_p_log_p("top_probs")} - {_sum_p_log_p("probs")})::FLOAT AS entropy,
    list_select(top_ids, ranks) AS top_ids, probs::FLOAT[] AS top_probs
), label AS unaligned_label FROM (
    SELECT *, list_position(scaled, list_max(scaled)) AS best, list_sum(top_probs) / list_sum(scaled) AS norm,
           list_grade_up(scaled, 'DESC') AS ranks, [p * norm FOR p IN list_sort(scaled, 'DESC')] AS probs
    FROM (
        SELECT *, list_transform(top_probs, lambda p, i: p * ({array(factors)}::DOUBLE[])[top_ids[i] + 1]) AS scaled
        FROM {labels}
    )
)""",
    )


def _sum_p_log_p(probs: str) -> str:
    return f"list_sum([p * ln(greatest(p, 1e-30)) FOR p IN {probs}])"


def _align_history(script: Script, aligned: Relation, previous: Relation | None) -> Relation:
    """Make `prev_label`, `prev_conf` and `flips` comparable with the `aligned` labels.

    `previous` is the iteration before, aligned too, or None if it can't be.
    """
    if previous:
        comment = "The iteration before is aligned to the same shares, and the last flip is counted between the two."
        prev_label = "if(a.prev_label IS NULL, NULL, p.label)"
        prev_conf = "if(a.prev_label IS NULL, NULL, p.conf)"
        join = f" LEFT JOIN {previous} p ON a.id = p.id"
    else:
        comment = "The iteration before can't be aligned, so it agrees wherever it agreed with the teacher's own label."
        prev_label = "if(a.unaligned_label = a.prev_label, a.label, a.prev_label)"
        prev_conf = "a.prev_conf"
        join = ""
    return script.view(
        "aligned_history",
        comment,
        f"""
SELECT a.* REPLACE (
    {prev_label} AS prev_label, {prev_conf} AS prev_conf,
    a.flips - (a.unaligned_label <> a.prev_label)::INT + (a.label <> {prev_label})::INT AS flips
) FROM {aligned} a{join}""",
    )
