"""The rules that decide which pool images are candidates. Each defines a relation, and returns its name."""

import pyarrow as pa

from nslabels.errors import NslabelsError, counted, require
from nslabels.selection.script import Script
from nslabels.store.connection import Connection, Relation, register

_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


class NothingSelected(NslabelsError):
    """No pool image passes the rules and the predicate."""


def apply_corrections(script: Script, labels: Relation, human: pa.Table, class_list: str) -> Relation:
    """Put people's labels in place of the teacher's. `human` has `id` and `label_id`."""
    if not len(human):
        return labels
    human_labels = register(script.db, "human_labels", human.rename_columns(["human_id", "human"]))
    name = f"{class_list}[human + 1]"
    certain = {"label": name, "label_id": "human", "conf": "1", "margin": "1", "entropy": "0"}
    certain |= {"top_ids": "[human]", "top_probs": "[1]", "prev_label": name, "prev_conf": "1", "flips": "0"}
    columns = ",\n".join(f"    if(human IS NULL, {column}, {value}) AS {column}" for column, value in certain.items())
    return script.view(
        "corrected",
        "An image that a person has labelled reads as certain, and as if it had always been.",
        f"SELECT l.* REPLACE (\n{columns}\n) FROM {labels} l LEFT JOIN {human_labels} ON id = human_id",
    )


def adaptive_thresholds(script: Script, labels: Relation, unselectable: Relation) -> Relation:
    """Return FreeMatch's self-adaptive `threshold` for each `class_id`, from the teacher's own `labels`."""
    selectable = f"{labels} ANTI JOIN {unselectable} USING (id)"
    return script.table(
        "thresholds",
        "A class's threshold is the pool's mean confidence, scaled by its mass over the largest class's.",
        f"""
SELECT class_id, (SELECT avg(conf) FROM {selectable}) * sum(p) / max(sum(p)) OVER () AS threshold
FROM (SELECT unnest(top_ids) AS class_id, unnest(top_probs) AS p FROM {selectable})
GROUP BY class_id""",
    )


def above_thresholds(script: Script, labels: Relation, thresholds: Relation) -> Relation:
    return script.view(
        "adapted",
        "",
        f"SELECT l.* FROM {labels} l JOIN {thresholds} ON label_id = class_id WHERE conf >= threshold::FLOAT",
    )


def apply_predicate(
    script: Script, labels: Relation, unselectable: Relation, predicate: str | None, weight: str | None
) -> Relation:
    """Return `id`, `label_id`, `conf` and any `weight` of the rows that pass. Both expressions have been checked."""
    weight_column = "" if weight is None else f", (\n    {weight}\n)::FLOAT AS weight"
    candidates = script.view(
        "candidates",
        f"Of these, the ids in `{unselectable}` are left out: images that are held out, labelled or copies.",
        f"SELECT id, label_id, conf{weight_column} FROM {labels} WHERE (\n    {predicate or 'true'}\n)",
    )
    if weight is not None:
        invalid, largest = script.db.execute(f"""
            SELECT count_if((weight >= 0 AND isfinite(weight)) IS NOT TRUE), max(weight)
            FROM {candidates} ANTI JOIN {unselectable} USING (id)""").fetchall()[0]
        require(
            not invalid, f"--weight is negative, null or not finite for {counted(invalid or 0, 'image')}. Change it."
        )
        require(largest != 0, "--weight is 0 for every image, so a student would learn nothing from them.")
    return candidates


def nothing_selected(
    db: Connection, labels: Relation, unselectable: Relation, predicate: str | None, iteration: int
) -> NothingSelected:
    """Return the error for an empty selection, with the quantiles that suggest a better threshold."""
    query = f"SELECT quantile_cont(conf, ?) FROM {labels} ANTI JOIN {unselectable} USING (id)"
    values = db.execute(query, [list(_QUANTILES.values())]).fetchall()[0][0]
    quantiles = ", ".join(f"{name} {value:.3f}" for name, value in zip(_QUANTILES, values, strict=True))
    return NothingSelected(
        f"No pool image of iteration {iteration} satisfies `{predicate or 'the rules'}`, so no manifest was written. "
        f"Loosen the predicate. The pool's confidence quantiles: {quantiles}."
    )
