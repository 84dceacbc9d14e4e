"""The numbers behind the report's charts, galleries and lineage. Each is an aggregate, so none grows with the pool."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from nslabels.errors import counted
from nslabels.inspection.gallery import Group, Strip
from nslabels.inspection.report_classes import ClassRow
from nslabels.inspection.report_verdict import StoredPredictions
from nslabels.options.images import Split
from nslabels.relations.views import Views
from nslabels.stats import wilson_interval
from nslabels.store.connection import Connection, Relation
from nslabels.store.records import Iteration, Manifest, Model

_BINS = 20
_THUMBNAILS = 3000  # in all the classes' galleries
_STRIPS = 4
_MAX_IN_STRIP = 8


def define_pool_labels(views: Views, iteration: Iteration, unselectable: Relation) -> Relation:
    """Define an iteration's labels of the images that may be selected."""
    select = f"FROM {views.scan(iteration)} ANTI JOIN {unselectable} USING (id)"
    return views.create(f"_pool_{iteration.number}", select)


def confidence_histogram(db: Connection, pool: Relation) -> np.ndarray:
    """Return the share of the pool in each of `_BINS` equal bins."""
    rows = db.sql(f"""
        SELECT least(floor(conf * {_BINS}), {_BINS - 1})::INT AS bin, count(*) AS n
        FROM {pool} GROUP BY ALL""").fetchnumpy()
    counts = np.bincount(rows["bin"], rows["n"], _BINS)
    shares: np.ndarray = counts / max(counts.sum(), 1)
    return shares


def by_class(db: Connection, pool: Relation, classes: list[str], manifest: Relation | None) -> pa.Table:
    """Return each class's `label`, `pool` images, mean `conf` and `samples` in the manifest, the commonest first."""
    counted = db.sql(f"SELECT label_id, count(*), avg(conf) FROM {pool} GROUP BY ALL").fetchall()
    in_pool = {classes[label_id]: {"pool": count, "conf": conf} for label_id, count, conf in counted}
    samples = dict(db.sql(f"SELECT label, sum(repeats) FROM {manifest} GROUP BY ALL").fetchall()) if manifest else {}
    rows = [
        {"label": name, "pool": 0, "conf": None, "samples": samples.get(name, 0)} | in_pool.get(name, {})
        for name in classes
    ]
    return pa.Table.from_pylist(rows).sort_by([("pool", "descending"), ("label", "ascending")])


def class_galleries(
    db: Connection,
    pool: Relation,
    corrected: Relation,
    manifest: Relation | None,
    classes: list[ClassRow],
    corrections: pa.Table,
) -> dict[str, Group]:
    """Return a gallery of pool images for each class that has some, by name, as far down `classes` as there is room.

    An image that a person has corrected is under the class that they gave it, and is never offered for review.
    """
    count = int(np.clip(_THUMBNAILS // (_STRIPS * len(classes)), 1, _MAX_IN_STRIP))
    # Half the confidence breaks ties, and never outweighs a flip or a repeat.
    extremes = db.sql(f"""
        SELECT label, arg_max(id, conf, {count}), arg_min(id, coalesce(margin, conf), {count}),
               arg_max(id, flips + conf::DOUBLE / 2, {count}) FILTER (flips > 0)
        FROM {pool} ANTI JOIN {corrected} USING (id) GROUP BY ALL""").fetchall()
    strips: dict[str, list[Strip]] = defaultdict(list)
    for label, surest, borderline, flipped in extremes:
        strips[label].append(Strip(title="Surest", ids=surest))
        strips[label].append(Strip(title="Borderline", ids=borderline))
        if flipped:
            strips[label].append(Strip(title="Flipped most often", ids=flipped))
    if manifest:
        repeated = db.sql(f"""
            SELECT label, arg_max((id, repeats), repeats + conf::DOUBLE / 2, {count})
            FROM {manifest} ANTI JOIN {corrected} USING (id) WHERE repeats > 1 GROUP BY ALL""").fetchall()
        for label, pairs in repeated:
            badges = [f"{repeats:,} times" for _, repeats in pairs]
            ids = [image for image, _ in pairs]
            strips[label].append(Strip(title="Most repeated in the newest manifest", ids=ids, badges=badges))
    by_people = defaultdict(list)
    for row in corrections.to_pylist():
        if row["split"] == "unlabeled" and not row["rejected"]:
            by_people[row["human_label"]].append(row["id"])
    for label, ids in by_people.items():
        strips[label].append(Strip(title=f"Labelled by people ({len(ids):,})", ids=ids[:count]))

    shown = [row for row in classes if row.name in strips][: _THUMBNAILS // _STRIPS]
    return {
        row.name: Group(
            key=f"class-{position}",
            title=f"{row.name} ({row.pool:,})",
            section="The pool by class, worst first",
            strips=strips[row.name],
        )
        for position, row in enumerate(shown)
    }


def accuracies(stored: StoredPredictions, split: Split) -> dict[str, tuple[float, float, float]]:
    """Return the accuracy and its 95% interval, by name, of each stored model that was scored on a split."""
    found = {}
    for model in stored.images.store.catalog.all(Model):
        if rows := stored.of(model.digest, split):
            right = int(rows["correct"].to_numpy().sum())
            found[model.name] = (right / len(rows), *wilson_interval(right, len(rows)))
    return found


def describe_rules(manifest: Manifest) -> str:
    """Return how a manifest was selected, in words and in the order in which the rules apply."""
    rules: dict[str, Any] = manifest.rules
    priors = {"auto": "the pool's estimated", "labeled": "the labelled set's", "equal": "equal"}
    parts = []
    if rules.get("in_domain"):
        parts.append("in domain")
    if rules.get("align"):
        parts.append(f"aligned to {priors[rules['align']]} class shares")
    if rules.get("adaptive"):
        parts.append("above each class's adaptive threshold")
    if manifest.predicate:
        parts.append(f"where {manifest.predicate}")
    if rules.get("weight"):
        parts.append(f"weighted by {rules['weight']}")
    if manifest.balance == "auto":
        parts.append("balanced to the pool's class shares")
    elif manifest.balance:
        parts.append(f"{counted(int(manifest.balance), 'sample')} a class")
    if rules.get("top_share"):
        parts.append(f"the surest {rules['top_share']:.0%} of each class")
    if manifest.max_repeat:
        parts.append(f"at most {manifest.max_repeat:,} of any image")
    return "; ".join(parts) or "every image"
