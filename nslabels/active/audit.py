"""`audit` and the relation `label_issues`: given labels that are probably wrong."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.active.coverage import Mask
from nslabels.active.features import Embedder, cached_features
from nslabels.active.mistakes import find_mistakes
from nslabels.active.sample import Sample
from nslabels.active.sheet import Sheet
from nslabels.errors import counted, require
from nslabels.heads.ensemble import rank_in_class
from nslabels.options.active import LIKELY, MIN_SCORE, AuditOptions
from nslabels.progress import Reporter
from nslabels.store import Store, decisions
from nslabels.store.features import FeatureTable
from nslabels.store.images import HELD_OUT, Images
from nslabels.store.lineage import stable_sample
from nslabels.store.tables import Ids

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "path": pa.string(),
        "split": pa.string(),
        "label": pa.string(),
        "suggested": pa.string(),
        "score": pa.float32(),
    }
)
_MIN_IN_CLASS = 3  # labels: with fewer, the others can't outvote a wrong one
_RELIABLE_IN_CLASS = 10
_AT_ONCE = 6000  # images, or more with many classes: the graph costs the square of this
_MAX_AT_ONCE = 20_000
_MAX_CLASSES = 2000  # a part holds several numbers for each image and class
_SEVERAL = 3


@dataclass(frozen=True, kw_only=True)
class Audited:
    issues: pa.Table
    checked: int  # labels
    likely_wrong: int  # those with a score of 0.5 or more
    model: str
    path: str | None
    notes: list[str]


def audit(options: AuditOptions) -> Audited:
    """List the labels that are likeliest to be wrong. No label changes."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    sheet = Sheet(store, options.out, SCHEMA.names, overwrite=options.overwrite)
    images = Images(store)
    given = given_labels(images)
    require(
        len(_classes(_in_large_classes(given))) > 1,
        f"An audit needs two classes with {_MIN_IN_CLASS} labelled images each. Add them with "
        "`nslabels add FOLDER --as labeled`, or give some with `nslabels label`.",
    )
    table = Embedder(store, reporter, options.model, options.device).features(given["id"].to_numpy())
    scored = _scored(images, table, reporter)
    if unchecked := len(given) - len(scored):
        reporter.note(
            f"{counted(unchecked, 'label')} could not be checked: the image can't be read, or its class has fewer "
            f"than {_MIN_IN_CLASS} images."
        )
    if _are_few(given.filter(pc.field("split") != "test")):
        reporter.note(f"With under {_RELIABLE_IN_CLASS} labels a class, many of the labels listed will be right.")
    issues = _listed(images, scored, options.min_score)
    return Audited(
        issues=issues,
        checked=len(scored),
        likely_wrong=len(_listed(images, scored, LIKELY)),
        model=table.backbone,
        path=sheet.write(issues),
        notes=reporter.notes,
    )


def label_issues(images: Images, table: FeatureTable | None = None) -> pa.Table:
    """Return the audit of the labelled images that have features already, by default in the store's newest table."""
    table = table or cached_features(images.store)
    return _listed(images, _scored(images, table, Reporter()), MIN_SCORE) if table else SCHEMA.empty_table()


def note_wrong_labels(images: Images, reporter: Reporter) -> None:
    """Say so if several labels outside the test split look wrong. It embeds nothing, and reads a bounded sample."""
    if table := cached_features(images.store):
        given = _with_features(given_labels(images).filter(pc.field("split") != "test"), table)
        some = given.take(stable_sample(np.arange(len(given)), _AT_ONCE))
        wrong = len(_listed(images, _judge(images, table, some, Reporter()), LIKELY))
        if wrong >= max(_SEVERAL, len(some) / 100) and not _are_few(some):
            reporter.note(
                f"{wrong:,} of {len(some):,} labels that were checked look wrong. `nslabels audit` lists them."
            )


def _are_few(given: pa.Table) -> bool:
    """Return whether the labels are so few that the head itself is often wrong with confidence."""
    return len(given) < _RELIABLE_IN_CLASS * len(given["label"].unique())


def given_labels(images: Images) -> pa.Table:
    """Return `id`, `label`, `split` and `hash` of every image that is trained or scored on by a person's label."""
    held_out = [images.with_labels(split).rename_columns(["id", "label"]) for split in HELD_OUT]
    rows = pa.concat_tables([images.labeled(), *held_out]).sort_by("id")
    details = images.by_id.take(rows["id"].to_numpy(), ["split", "hash"]) if len(rows) else images.schema.empty_table()
    content = pc.coalesce(details["hash"], rows["id"].cast(pa.string()))
    return rows.append_column("split", details["split"]).append_column("hash", content)


def _scored(images: Images, table: FeatureTable, reporter: Reporter) -> pa.Table:
    """Return the labels that can be checked, with `suggested` and `score`.

    Test labels help to judge only each other, so that no change to the training labels follows from them.
    """
    given = _with_features(given_labels(images), table)
    is_test = pc.field("split") == "test"
    scored = _judge(images, table, given.filter(~is_test), reporter)
    if len(given.filter(is_test)):
        scored = pa.concat_tables([scored, _judge(images, table, given, reporter).filter(is_test)])
    return scored


def _judge(images: Images, table: FeatureTable, given: pa.Table, reporter: Reporter) -> pa.Table:
    """Judge each of the `given` labels by the others, in parts that each have an even share of every class."""
    # Copies of an image would vouch for each other.
    distinct = given.group_by(["hash", "label"], use_threads=False).aggregate([("id", "min")])
    distinct = _in_large_classes(distinct.take(stable_sample(np.arange(len(distinct)), len(distinct))))
    names = _classes(distinct)
    ids: Ids = distinct["id_min"].to_numpy()
    labels = pc.index_in(distinct["label"], names).to_numpy().astype(np.int64)
    scores = np.full(len(ids), np.nan, np.float32)
    suggested = labels.copy()

    at_once = min(max(_AT_ONCE, 20 * len(names)), _MAX_AT_ONCE)
    parts = -(-len(ids) // at_once) if len(names) > 1 else 0
    pool = images.ids("selectable AND human_label IS NULL") if parts == 1 else ids[:0]
    pool = stable_sample(pool[table.has(pool)], at_once - len(ids)) if len(pool) else pool
    part_of = np.argsort(np.argsort(labels, stable=True)) % max(parts, 1)
    is_example = rank_in_class(labels) < _MIN_IN_CLASS  # these are in every part, so that each has every class
    for part in range(parts):
        reporter.advance("Auditing", len(ids) * part // parts, len(ids))
        rows = np.flatnonzero((part_of == part) | is_example)
        sample = Sample([table.take(np.concatenate([ids[rows], pool]), layer) for layer in table.layers], len(names))
        chances, others = find_mistakes(sample, np.arange(len(rows)), labels[rows], len(names))
        own = part_of[rows] == part
        scores[rows[own]] = chances[own]
        suggested[rows[own]] = others[own]
    reporter.advance("Auditing", len(ids), len(ids))
    judged = distinct.select(["hash", "label"]).append_column("suggested", names.take(suggested))
    judged = judged.append_column("score", pa.array(scores)).filter(~np.isnan(scores))
    return given.join(judged, ["hash", "label"], join_type="inner")


def _classes(rows: pa.Table) -> pa.Array:
    names = rows["label"].unique().sort()
    require(len(names) <= _MAX_CLASSES, f"An audit takes up to {_MAX_CLASSES:,} classes, and there are {len(names):,}.")
    return names


def _with_features(given: pa.Table, table: FeatureTable) -> pa.Table:
    return given.filter(table.has(given["id"].to_numpy()))


def _in_large_classes(rows: pa.Table) -> pa.Table:
    counts = pc.value_counts(rows["label"])
    large = counts.field("values").filter(pc.greater_equal(counts.field("counts"), _MIN_IN_CLASS))
    return rows.filter(pc.is_in(rows["label"], large))


def _listed(images: Images, scored: pa.Table, min_score: float) -> pa.Table:
    rows = scored.filter(pc.field("score") >= min_score).sort_by([("score", "descending"), ("id", "ascending")])
    rows = rows.filter(~_confirmed(images, rows))
    return rows.append_column("path", images.paths(rows["id"].to_numpy())).select(SCHEMA.names).cast(SCHEMA)


def _confirmed(images: Images, rows: pa.Table) -> Mask:
    """Return which of these labels have been given twice, by a source and a person or by two decisions."""
    if not images.has_log or not len(rows):
        return np.zeros(len(rows), bool)
    aliased = images.store.class_changes.aliased
    decided = decisions.in_force(decisions.about(images, rows), decisions.LABEL)
    contents = pc.coalesce(decided["hash"], decided["id"].cast(pa.string()))
    # Decisions in one batch are one act, even if they name several copies.
    acts = set(
        zip(contents.to_pylist(), aliased(decided["label"]).to_pylist(), decided["batch"].to_pylist(), strict=True)
    )
    times = Counter((content, label) for content, label, _ in acts)
    sources = images.by_id.take(rows["id"].to_numpy(), ["_source_split", "_source_label"])
    from_source = pc.and_(
        pc.not_equal(sources["_source_split"], "unlabeled"), pc.equal(aliased(sources["_source_label"]), rows["label"])
    )
    given = [times[each] for each in zip(rows["hash"].to_pylist(), rows["label"].to_pylist(), strict=True)]
    confirmed: Mask = np.array(given) + from_source.fill_null(False).to_numpy() > 1
    return confirmed
