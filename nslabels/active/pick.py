"""`pick`: the images that are most worth labelling now."""

from dataclasses import dataclass

import pyarrow as pa

from nslabels.active.learner import Learner
from nslabels.active.sheet import Sheet
from nslabels.errors import counted
from nslabels.options.active import PickOptions
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.images import Images

# `label` and `reject` are for a person to fill in.
_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "path": pa.string(),
        "label": pa.string(),
        "reject": pa.string(),
        "suggested": pa.string(),
        "conf": pa.float32(),
    }
)


@dataclass(frozen=True, kw_only=True)
class Picked:
    images: pa.Table  # the most useful first
    pool: int  # undecided images that meet the condition
    considered: int  # of those, how many were in the sample
    model: str
    path: str | None
    notes: list[str]


def pick(options: PickOptions) -> Picked:
    """Choose pool images for a person to label. Nothing is decided about them."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    sheet = Sheet(store, options.out, _SCHEMA.names, overwrite=options.overwrite)
    learner = Learner(store, reporter, options.model, options.where, options.device, picks=options.n)
    images = Images(store)  # embedding may have read images for the first time, and found copies among them
    fit = learner.fit(images)
    ids = fit.next(options.n)
    if len(ids) < options.n:
        left = fit.considered - len(ids)
        twins = f" The other {left:,} are near-identical to these or to decided images." if left else ""
        reporter.note(f"Found only {counted(len(ids), 'image')} to label.{twins}")

    guesses = [top[0] if top else (None, None) for top in fit.suggest(ids, top=1)]
    blank = pa.nulls(len(ids), pa.string())
    columns = [ids, images.paths(ids), blank, blank, [name for name, _ in guesses], [conf for _, conf in guesses]]
    rows = pa.table(columns, schema=_SCHEMA)
    return Picked(
        images=rows,
        pool=len(fit.pool),
        considered=fit.considered,
        model=fit.table.backbone,
        path=sheet.write(rows),
        notes=reporter.notes,
    )
