"""`import`: another model's predictions become an iteration."""

from dataclasses import dataclass
from typing import Any

from nslabels.errors import listing, require
from nslabels.exchange import paths, predictions
from nslabels.exchange.matching import Matcher
from nslabels.exchange.sheets import Sheet, read_classes
from nslabels.limits import check_classes
from nslabels.progress import Callback, Reporter
from nslabels.relations.session import Connection, connect
from nslabels.relations.views import Views
from nslabels.sources.entries import LABEL_NAMES, class_name
from nslabels.sources.unread import add_unread
from nslabels.store import Location, Store, tables
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import TOP_K, LabelWriter, SoftLabels, plan_iteration

# Beside one of these, `label` is the truth.
_PREDICTED = ("prediction", "predicted_label", "predicted_class", "predicted", "pred_label", "pred")


@dataclass(frozen=True, kw_only=True)
class Imported:
    iteration: int
    teacher: str
    images: int
    added: int  # registered unread
    skipped: int  # rows for images that are neither in the pool nor in val
    classes: int
    top_k: int
    notes: list[str]


def import_(
    file: Location | Any,
    *,
    classes: Location | None = None,
    add_missing: bool = False,
    teacher: str | None = None,
    top_k: int = TOP_K,
    root: Location | None = None,
    store: Location | None = None,
    progress: Callback | None = None,
) -> Imported:
    """Store any model's predictions as the next iteration. The whole file is checked before anything is written.

    Args:
        file: Parquet, CSV or JSON Lines, with `path` and either `probs` or `label` and `conf`. An Arrow, pandas or
            Polars table will do too.
        classes: A file of class names, one on each line, in the order of `probs`. For `label` and `conf` the default
            is the labelled images' classes, else the labels that occur.
        add_missing: Add unknown paths to the pool, without reading them until their pixels are needed.
        teacher: What to call the model. Default: the file's name.
        top_k: How many classes' probabilities to keep for each image.
        root: The folder that relative paths start from. Default: whichever fits the store's images.
        store: The store's folder. Default: `$NSLABELS_STORE`, else `./nslabels.db`.
        progress: Called with each `Progress` and `Notice`.
    """
    require(top_k > 0, "--top-k must be 1 or more.")
    opened, reporter = Store(store) if add_missing else Store.open(store), Reporter(progress)
    sheet, images = Sheet(file, paths.COLUMN_NAMES), Images(opened)
    probs = sheet.choose(None, ("probs", "probabilities"), "a rename")
    label = sheet.choose(None, _PREDICTED, "a rename") or sheet.choose(None, LABEL_NAMES, "a rename")
    conf = sheet.choose(None, ("conf", "confidence", "score", "probability"), "a rename")
    if probs and (classes is not None or not (label and conf)):
        require(classes, f"{sheet.path} has {probs}: name their classes, one on each line, with --classes FILE.")
        columns = [probs]
    else:
        require(label and conf, f"{sheet.path} needs `probs`, or `label` and `conf`. It has: {listing(sheet.columns)}.")
        columns, top_k = [str(label), str(conf)], 1
    names = read_classes(classes) if classes else sorted(images.class_counts()) or _labels_in(sheet, columns[0])
    images.require_classes(names, f"The file {classes}", "Use the labelled images' class names, or another --store.")
    top_k = min(top_k, len(names))

    with connect() as db:
        Views(db, images)
        matcher, count = Matcher(db, images, sheet, root), 0
        for rows in sheet.batches([sheet.key, *columns], len(names) if len(columns) == 1 else 4):
            if len(columns) == 1:
                values = predictions.from_probs(sheet, rows, columns[0], len(names), top_k)
            else:
                values = predictions.from_labels(sheet, rows, columns[0], columns[1], names, bool(classes))
            matcher.add(rows, values)
            count += len(rows)
            reporter.advance("Checking", count, None)
        unknown = matcher.match()
        _check(db, matcher, unknown, add_missing)
        db.execute(f"CREATE TABLE known AS SELECT id, line FROM matched WHERE {TO_LABEL}")
        if unknown:
            db.execute("CREATE TABLE missing AS SELECT line, path FROM matched WHERE id IS NULL ORDER BY line")
            first_id = add_unread(opened, db.sql("SELECT path FROM missing").to_arrow_table()["path"], reporter)
            db.execute(f"INSERT INTO known SELECT {first_id} + rowid, line FROM missing; DROP TABLE missing")
        planned = plan_iteration(Images(opened), names, teacher=teacher or sheet.path.name, top_k=top_k)
        writer = LabelWriter(opened, planned, names)
        _write(db, writer, top_k)
    require(not writer.empty, f"No row of {sheet.path} is for a pool or val image, so there is nothing to import.")
    iteration = writer.finish()
    reporter.advance("Checking", count, count)

    if skipped := count - iteration.images:
        reporter.note(f"{skipped:,} rows are for images that are neither in the pool nor in val, and were skipped.")
    if without := Images(opened).table.count_rows(TO_LABEL) - iteration.images:
        reporter.note(f"{without:,} pool and val images have no row in {sheet.path.name}, and so no label.")
    return Imported(
        iteration=iteration.number,
        teacher=iteration.teacher,
        images=iteration.images,
        added=unknown,
        skipped=skipped,
        classes=len(names),
        top_k=top_k,
        notes=reporter.notes,
    )


def _labels_in(sheet: Sheet, column: str) -> list[str]:
    names: set[str] = set()
    for rows in sheet.batches([column], 4):
        names.update(map(class_name, sheet.required_text(rows, column).unique().to_pylist()))
        check_classes(len(names), str(sheet.path))
    require(len(names) > 1, f"{sheet.path} has only the label {listing(names)}. Name all the classes with --classes.")
    return sorted(names)


def _check(db: Connection, matcher: Matcher, unknown: int, add_missing: bool) -> None:
    if unknown and not add_missing:
        matcher.refuse_unknown("Add the images first, name their folder with --root, or pass --add-missing.")
    matcher.refuse(
        """SELECT max(line), any_value(written) || ' has a prediction already, at ' || min(line)
           FROM given WHERE hash(path) IN (SELECT hash(path) FROM given GROUP BY ALL HAVING count(*) > 1)
           GROUP BY path HAVING count(*) > 1""",
        "Give each image one row.",
    )
    if unknown:
        matcher.refuse(
            r"""SELECT line, written || ' is not a file on this machine' FROM matched
                WHERE id IS NULL AND regexp_matches(written, '^(\w+://|[A-Za-z]:[\\/])') AND written NOT LIKE 's3:%'""",
            "Give paths that can be opened here.",
        )


def _write(db: Connection, writer: LabelWriter, top_k: int) -> None:
    ordered = db.sql("SELECT id, top_ids, top_probs, margin, entropy FROM given JOIN known USING (line) ORDER BY id")
    for batch in filter(len, ordered.to_arrow_reader(max(1, tables.FRAGMENT_ROWS // top_k))):
        ids, top_ids, top_probs, margin, entropy = batch.columns
        lists = tables.matrix(top_ids), tables.matrix(top_probs)
        writer.add(SoftLabels(ids.to_numpy(), *lists, margin.to_numpy(), entropy.to_numpy()))
        if writer.due:
            writer.commit()
