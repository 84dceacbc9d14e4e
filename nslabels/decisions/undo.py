"""`undo`: take back one command's decisions, whole."""

from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import NslabelsError, require
from nslabels.options.decisions import UndoOptions
from nslabels.progress import Reporter
from nslabels.sources.near_copies import find_near_copies
from nslabels.store import Store, decisions, tables
from nslabels.store.images import Images
from nslabels.store.revision import Revision, revise

_NOT_BY_DEFAULT = ["add", "undo"]  # commands whose batches a bare `undo` passes over


@dataclass(frozen=True, kw_only=True)
class Undone:
    batch: int  # the one that was undone
    command: str  # that had made it
    taken_back: dict[str, int]  # decisions, by action
    restored: dict[str, int]  # those that the batch had itself taken back
    dry_run: bool
    redo: int | None = None  # the batch that records this, which can be undone in turn


def undo(options: UndoOptions) -> Undone:
    return undo_batch(
        Store.open(options.store), options.batch, dry_run=options.dry_run, reporter=Reporter(options.progress)
    )


def undo_batch(
    store: Store, batch: int | None = None, *, dry_run: bool = False, reporter: Reporter | None = None
) -> Undone:
    """Undo a batch: by default the newest that a person made and that is still in force."""
    results: list[Undone] = []

    def plan(images: Images) -> Revision:
        log = decisions.read(images) if images.has_log else decisions.as_migrated(images)
        number = _newest(log) if batch is None else batch
        rows = log.filter(pc.field("batch") == number)
        require(len(rows), f"There is no batch {number}. `nslabels sql 'FROM decisions'` lists them.")
        command = rows["command"][0].as_py()
        require(command != "add", f"Batch {number} holds images out. To take them out again, use `nslabels release`.")
        taken_back, restored, inverse = _inverse(log, rows)
        require(len(taken_back) or len(restored), f"Batch {number} has been undone already.")
        results.append(
            Undone(
                batch=number, command=command, taken_back=_count(taken_back), restored=_count(restored), dry_run=dry_run
            )
        )
        return Revision(decided=inverse, command="undo")

    if dry_run:
        plan(Images(store))
        return results[-1]
    redo = revise(store, plan).batch
    if decisions.HOLD_OUT in results[-1].taken_back | results[-1].restored:
        find_near_copies(store, reporter or Reporter())
    return replace(results[-1], redo=redo)


def undo_decisions(store: Store, numbers: list[int] | tables.Ids) -> int | None:
    """Undo single decisions, by their numbers in `decisions`. Return the new batch, or None if none was in force."""

    def plan(images: Images) -> Revision:
        log = decisions.read(images)
        rows = log.filter(pc.field("decision").isin(pa.array(numbers, pa.int64())))
        require(len(rows) == len(set(numbers)), "Not all of those decisions exist. The relation `decisions` has them.")
        return Revision(decided=_inverse(log, rows)[2], command="undo")

    return revise(store, plan).batch


def _inverse(log: pa.Table, rows: pa.Table) -> tuple[pa.Table, pa.Table, list[pa.Table]]:
    """Return the decisions that undoing `rows` takes back, those that it restores, and the rows to record for that.

    A decision is taken back with its repeats for re-saved files. One that `rows` had undone is restored as a repeat.
    """
    standing = decisions.in_force(log)
    taken_back = standing.filter(pc.field("origin").isin(_decided(rows)["origin"].combine_chunks()))
    undos = rows.filter((pc.field("action") == decisions.UNDO) & ~_is_undone(log))
    targets = _decided(log).filter(pc.field("decision").isin(undos["undoes"].combine_chunks()))
    in_force = set(zip(standing["origin"].to_pylist(), standing["id"].to_pylist(), strict=True))
    pairs = zip(targets["origin"].to_pylist(), targets["id"].to_pylist(), strict=True)
    restored = targets.filter(pa.array([pair not in in_force for pair in pairs], pa.bool_()))

    # Each change of the classes builds on the one before.
    class_changes = decisions.in_force(log, *decisions.CLASS_ACTIONS)
    ours = pa.concat_tables([taken_back, restored]).filter(pc.field("action").isin(decisions.CLASS_ACTIONS))
    if len(ours):
        later = class_changes.filter(pc.field("origin") > pc.max(ours["origin"]))["batch"]
        require(not len(later), f"The classes have been changed since, in batch {pc.max(later)}. Undo that first.")
    inverse = [decisions.undoing(taken_back), decisions.undoing(undos), decisions.repeating(restored)]
    return taken_back, restored, inverse if len(taken_back) or len(restored) else []


def _newest(log: pa.Table) -> int:
    """Return the newest batch by a person that has something to undo."""
    theirs = log.filter(~pc.field("command").isin(_NOT_BY_DEFAULT))
    standing = decisions.in_force(log)["origin"].combine_chunks()
    is_undo = pc.field("action") == decisions.UNDO
    open_rows = theirs.filter((~is_undo & pc.field("origin").isin(standing)) | (is_undo & ~_is_undone(log)))
    for number in tables.distinct(open_rows["batch"].to_numpy())[::-1].tolist():
        if _inverse(log, log.filter(pc.field("batch") == number))[2]:
            return int(number)
    raise NslabelsError("There is nothing to undo. `nslabels sql 'FROM decisions'` lists what has been decided.")


def _decided(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.field("action") != decisions.UNDO)


def _is_undone(log: pa.Table) -> pc.Expression:
    return pc.field("decision").isin(log["undoes"].drop_null().combine_chunks())


def _count(rows: pa.Table) -> dict[str, int]:
    return dict(Counter(rows["action"].to_pylist()))
