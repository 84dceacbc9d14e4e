"""`correct`: people's labels and rejections, which override every teacher."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import listing, require
from nslabels.exchange.matching import Matcher
from nslabels.io import cells, paths
from nslabels.io.cells import class_name
from nslabels.io.table_reader import Sheet
from nslabels.options.decisions import CorrectOptions
from nslabels.relations import catalog
from nslabels.relations.views import Views
from nslabels.sources.entries import LABEL_NAMES
from nslabels.store import Store
from nslabels.store.connection import connect
from nslabels.store.images import Images
from nslabels.store.revision import edit

_YES, _NO = ["true", "yes", "y", "x", "1"], ["false", "no", "n", "0"]

# Copies of an image share one correction, so their rows must agree too.
_CONFLICTS = """
SELECT max(line), arg_max(written, line) || ', or a copy of it, is corrected otherwise at ' || min(line)
FROM matched m JOIN images i USING (id) WHERE acts
GROUP BY coalesce(hash, id::VARCHAR) HAVING count(DISTINCT (new_label, reject)) > 1
"""


@dataclass(frozen=True, kw_only=True)
class Corrected:
    labeled: int
    rejected: int
    withdrawn: int  # earlier corrections that were taken back
    unchanged: int  # rows that are blank, or say what is recorded already


def correct(options: CorrectOptions) -> Corrected:
    """Record people's labels and rejections. They hold for every later manifest, and for each copy of the image."""
    opened = Store.open(options.store)
    sheet, images = Sheet(options.file, paths.COLUMN_NAMES), Images(opened)
    label = sheet.choose(None, LABEL_NAMES, "a rename")
    reject = sheet.choose(None, ("reject", "rejected"), "a rename")
    require(label or reject, f"{sheet.path} needs a column `label` or `reject`. It has: {listing(sheet.columns)}.")
    rows = sheet.read()
    blank = pa.chunked_array([pa.nulls(len(rows), pa.string())])

    answers = pc.utf8_lower(cells.text(rows[reject])) if reject else blank
    rejects = pc.is_in(answers, pa.array(_YES)).to_numpy()
    unclear = ~pc.is_in(answers, pa.array([*_YES, *_NO, None])).to_numpy()
    sheet.refuse(rows, unclear, "reject is {}", "Write true or false, or leave it empty.", answers)
    written = (cells.text(rows[label]) if label else blank).to_pylist()
    labels = [None if name is None or out else class_name(name) for name, out in zip(written, rejects, strict=True)]
    classes = catalog.classes(opened)["label"].to_pylist()
    known = {None, *classes}
    mend = f"The classes are: {listing(classes)}. To leave an image out, put true in a column `reject`."
    sheet.refuse(rows, np.array([name not in known for name in labels]), "unknown class {}", mend, labels)

    with connect() as db:
        Views(db, images)
        matcher, new_labels = Matcher(db, images, sheet, options.root), pa.array(labels, pa.string())
        acts = pc.or_(new_labels.is_valid(), answers.is_valid())
        matcher.add(rows, {"new_label": new_labels, "reject": rejects, "acts": acts})
        if matcher.match():
            matcher.refuse_unknown("Give paths as `images` has them, or name their folder with --root.")
        matcher.refuse(_CONFLICTS, "Keep one of the rows.")
        changes = db.sql("""
            SELECT DISTINCT id, new_label, reject FROM _stored_images JOIN matched USING (id)
            WHERE acts AND (new_label IS DISTINCT FROM human_label OR reject <> (rejected IS TRUE))""").to_arrow_table()
    if len(changes):
        now = datetime.now(UTC).replace(tzinfo=None)
        ids = changes["id"].to_numpy()
        edit(images, ids, human_label=changes["new_label"], rejected=changes["reject"], corrected_at=now)
    labeled, rejected = len(changes) - changes["new_label"].null_count, int(changes["reject"].to_numpy().sum())
    return Corrected(
        labeled=labeled,
        rejected=rejected,
        withdrawn=len(changes) - labeled - rejected,
        unchanged=len(rows) - len(changes),
    )
