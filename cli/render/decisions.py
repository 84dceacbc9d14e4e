"""What `correct`, `undo`, `retire`, `release` and `classes` recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, print_table
from nslabels.errors import counted, listing, printable

if TYPE_CHECKING:
    from nslabels.decisions.classes import Classes
    from nslabels.decisions.release import Released
    from nslabels.decisions.undo import Undone
    from nslabels.exchange.correct import Corrected
    from nslabels.sources.retire import Retired

_AFTER_CLASS_CHANGE = {
    "add": "Give images the new classes with `label` or `correct`, then train again.",
    "rename": "Models, iterations and manifests follow the new name. Nothing needs retraining.",
    "merge": "Models now add those classes' probabilities. Train again to learn them as one.",
    "drop": "Those images are no longer used, and models no longer predict the class.",
}


def correct(result: Corrected) -> Commands:
    recorded, took_back = ("Would record", "Would take back") if result.dry_run else ("Recorded", "Took back")
    print(f"{recorded} {counted(result.labeled, 'label')} and {counted(result.rejected, 'rejection')}.")
    if result.withdrawn:
        print(f"{took_back} {counted(result.withdrawn, 'earlier correction')}.")
    if result.unchanged:
        print(f"{counted(result.unchanged, 'row')} changed nothing.")
    if result.cleared:
        print(f"Cleared {counted(result.cleared, 'image')} of being a near-copy.")
    _print_undo(result.batch)
    if result.batch is None:
        return []
    return [["run"] if result.labeled else ["status"]]


def undo(result: Undone) -> Commands:
    counts = [f"{counted(count, f'{action} decision')} taken back" for action, count in result.taken_back.items()]
    counts += [f"{counted(count, f'{action} decision')} restored" for action, count in result.restored.items()]
    print(f"{'Would undo' if result.dry_run else 'Undid'} batch {result.batch} ({result.command}): {listing(counts)}.")
    if result.redo is not None:
        print(f"`nslabels undo {result.redo}` redoes it.")
    return []


def retire(result: Retired) -> Commands:
    print(f"{'Would retire' if result.dry_run else 'Retired'} {counted(result.retired, 'pool image')}.")
    _print_undo(result.batch)
    return [] if result.dry_run else [["status"]]


def release(result: Released) -> Commands:
    images = counted(result.released, f"{result.from_} image")
    print(f"{'Would release' if result.dry_run else 'Released'} {images}.")
    _print_undo(result.batch)
    return [] if result.dry_run else [["status"]]


def classes(result: Classes) -> Commands:
    table = result.classes
    if not len(table):
        print("The store has no classes yet.")
    else:
        print_table(table if any(table["former_names"].to_pylist()) else table.drop_columns(["former_names"]))
    if result.dropped:
        print(printable(f"Dropped: {listing(result.dropped)}. `nslabels classes add NAME` restores one."))
    if result.action:
        print(_AFTER_CLASS_CHANGE[result.action] if result.batch else "That changed nothing.")
    _print_undo(result.batch)
    return [["run"]] if result.batch and result.action in ("merge", "drop") else []


def _print_undo(batch: int | None) -> None:
    if batch is not None:
        print(f"`nslabels undo {batch}` takes this back.")
