"""Saving and undoing the page's decisions.

The page names a decision by what it says, and never by a number that the server gave it. So it can send a decision
again, or undo it, after a lost reply, a reload or a restart of the server.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.decisions import record
from nslabels.decisions.classes import classes
from nslabels.decisions.undo import undo_decisions
from nslabels.errors import require
from nslabels.options.decisions import ClassesOptions
from nslabels.store import Store, decisions
from nslabels.store.images import Images

_COMMAND = "label"
_RECENT_BATCHES = 100  # that are searched for decisions to undo after a reload


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What one key press decided: a label for each of some images, their rejection, or a new class."""

    action: str
    ids: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    hold_out: bool = field(default=False, compare=False)  # it has no effect on an image that is held out already

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Decision":
        action = body.get("action")
        ids = checked_ids(body.get("ids", []))
        labels = body.get("labels", [])
        counts = {decisions.LABEL: len(ids), decisions.REJECT: 0, decisions.ADD_CLASS: 1}
        require(isinstance(action, str) and action in counts, f"The action must be one of {', '.join(counts)}.")
        assert isinstance(action, str)
        require(bool(ids) != (action == decisions.ADD_CLASS), "A label or a rejection, and only those, needs images.")
        is_names = isinstance(labels, list) and all(isinstance(name, str) for name in labels)
        require(is_names and len(labels) == counts[action], f"That action takes {counts[action]} class names.")
        return cls(action=action, ids=ids, labels=labels, hold_out=body.get("hold_out") is True)


def checked_ids(ids: object) -> list[int]:
    is_ids = isinstance(ids, list) and all(type(each) is int and 0 <= each < 2**63 for each in ids)
    require(is_ids, "Give a list of image ids.")
    assert isinstance(ids, list)
    return ids


def save(store: Store, decision: Decision, *, is_retry: bool) -> None:
    """Commit a decision, unless this is a retry and the first try succeeded."""
    if decision.action == decisions.ADD_CLASS:
        classes(ClassesOptions("add", decision.labels, store=store.path))
        return
    images = Images(store)
    decision = _as_stored(images, decision)
    if is_retry and [each for each, _ in _batches(images, _about(images, decision))[:1]] == [decision]:
        return
    if decision.action == decisions.REJECT:
        record.reject(store, decision.ids, command=_COMMAND)
    else:
        # The search for near-copies can take minutes, and every command that trains or selects starts with it.
        hold_out: Literal["val"] | None = "val" if decision.hold_out else None
        record.label(store, decision.ids, decision.labels, hold_out=hold_out, command=_COMMAND, search=False)


def undo(store: Store, decision: Decision) -> None:
    """Take back the newest batch that made this decision, if one is still in force."""
    images = Images(store)
    if decision.action == decisions.ADD_CLASS:
        added = decisions.in_force(decisions.with_actions(images, decisions.ADD_CLASS))
        numbers = added.filter(pc.field("label") == record.checked_name(decision.labels[0]))["decision"].to_pylist()[
            -1:
        ]
    else:
        decision = _as_stored(images, decision)
        numbers = next(
            (numbers for each, numbers in _batches(images, _about(images, decision)) if each == decision), []
        )
    if numbers:
        undo_decisions(store, numbers)


def recent(images: Images, count: int) -> list[Decision]:
    """Return the page's newest decisions about images that are still in force, the newest first."""
    newest = images.log.batch
    rows = decisions.read(images, {"batch": pa.array(range(newest - _RECENT_BATCHES, newest + 1), pa.int64())})
    return [each for each, _ in _batches(images, rows)[:count]]


def _as_stored(images: Images, decision: Decision) -> Decision:
    """Return a decision with its classes as the store spells them today."""
    known = record.known_classes(images, decision.labels)
    return replace(decision, labels=[known.get(name) or record.checked_name(name) for name in decision.labels])


def _about(images: Images, decision: Decision) -> pa.Table:
    return decisions.read(images, {"id": pa.array(decision.ids, pa.int64())})


def _batches(images: Images, log: pa.Table) -> list[tuple[Decision, list[int]]]:
    """Return the decisions in force that the page made, the newest first, each with the numbers of its rows."""
    by_batch = defaultdict(list)
    rows = decisions.in_force(log).filter(pc.field("command") == _COMMAND).sort_by("decision")
    for row in rows.select(["decision", "batch", "action", "id", "label"]).to_pylist():
        by_batch[row["batch"]].append(row)
    aliases = images.store.class_changes.aliases
    found = []
    for batch in reversed(by_batch.values()):
        if said := [row for row in batch if row["action"] in decisions.CORRECTIONS]:
            decision = Decision(
                action=said[0]["action"],
                ids=[row["id"] for row in said],
                labels=[aliases.get(row["label"], row["label"]) for row in said if row["label"] is not None],
                hold_out=len(said) < len(batch),
            )
            found.append((decision, [row["decision"] for row in batch]))
    return found
