"""What a run has been asked for, and the recipe that fills in the rest."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from nslabels.options.training import SMOOTHING

# Options of `train` that every model of a run takes.
_SHARED = ("img_size", "batch_size", "aug", "hflip", "vflip", "color", "magnitude", "seed", "precision", "compile")
_PLAIN = {"hard": False, "temperature": 1.0, "smoothing": SMOOTHING, "pseudo_only": False, "freeze": 0.0}
PAPER = {"relabels": 1, "warm": False, "where": "conf > 0.3", "balance": 130_000, "align": "none"}
PAPER |= {"temperature": 1.0, "in_domain": False}

_FIRST_SHARE, _LAST_SHARE = 0.5, 0.95
_MAX_RELABELS = 100
_MIN_STEPS_BETWEEN = {"cpu": 50, "mps": 100, "cuda": 200}
RELABELLING_SHARE = 0.2  # of a budget in minutes
TEACHER_SHARE = 0.12
TUNING = 0.2  # the length of a fine-tune, against the training before it
FADED = 0.002  # a gain on val below which no further round is tried


@dataclass(frozen=True)
class Settings:
    """`options` are those of `run` that were given."""

    options: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.options.get(name)

    def of_round(self, name: str, number: int) -> Any:
        """From an option that lists a value for each round. The last serves the rounds after it."""
        values = self[name] or [None]
        return values[min(number, len(values)) - 1]

    def mentions(self, columns: str) -> bool:
        return bool(re.search(rf"\b({columns})\b", f"{self['where']} {self['weight']}", re.IGNORECASE))

    def rounds(self, device: str, *, warm: bool) -> int:
        listed = max(len(self["student"] or ()), len(self["ratio"] or ()))
        return int(
            self["rounds"] or (listed > 1 and listed) or (3 if self["paper"] or (device == "cuda" and not warm) else 1)
        )

    def for_teacher(self) -> dict[str, Any]:
        return _given(self._shared() | {"model": self["model"], "init": self["init"]})

    def for_student(self, number: int, start: dict[str, Any]) -> dict[str, Any]:
        """`start` says which weights to start from, unless the round has a student of its own."""
        weights = {"model": named} if (named := self.of_round("student", number)) else start
        teaching = {"hard": self["hard"], "temperature": self["temperature"] or 0.5, "pseudo_only": self["two_stage"]}
        length = {"steps": self["steps"], "lr": self["lr"], "ratio": self.of_round("ratio", number)}
        return _given(self._shared() | weights | teaching | length | {"seed": self["seed"] + number})

    def for_control(self, recipe: dict[str, Any], start: dict[str, Any], steps: int) -> dict[str, Any]:
        """The student's `recipe`, but for what concerns pseudo-labels."""
        alike = {name: recipe[name] for name in (*_SHARED, "lr") if name not in ("aug", "precision", "compile")}
        return _given(self._shared() | alike | start | {"steps": steps})

    def for_tuning(self, model: str, recipe: dict[str, Any], size: int | None) -> dict[str, Any]:
        """A short spell on the labelled images. At another `size`, with early layers fixed and little noise."""
        spell = {
            "init": model,
            "steps": max(1, int(TUNING * recipe["steps"])),
            "lr": recipe["lr"] / 10,
            "compile": False,
        }
        gentle = {"img_size": size, "freeze": 0.3, "ops": 0, "cutout": 0.0, "min_crop": 1.0} if size else {}
        return _given(self._shared() | spell | gentle)

    def selection(self, through: float) -> dict[str, Any]:
        """The options of `query`, `through` the run from 0 to 1. More of each class is trusted as it goes on."""
        balance, align = self["balance"] or "auto", self["align"] or "auto"
        growing = round(_FIRST_SHARE + (_LAST_SHARE - _FIRST_SHARE) * through, 3)
        return {
            "predicate": self["where"],
            "balance": None if balance == "none" else balance,
            "align": None if align == "none" else align,
            "top_share": self["top_share"] or (growing if balance == "auto" else None),
            **{name: self[name] for name in ("adaptive", "weight")},
        }

    def _shared(self) -> dict[str, Any]:
        return _PLAIN | {name: self[name] for name in _SHARED}


def relabels(steps: int, affordable: float, device: str) -> int:
    """How often a student relabels the pool, if that many passes over it are `affordable`."""
    return int(np.clip(min(affordable, steps / _MIN_STEPS_BETWEEN[device]), 1, _MAX_RELABELS))


def ends(steps: int, relabels: int) -> list[int]:
    """The step at which each manifest gives way to the next."""
    return sorted({math.ceil(steps * part / relabels) for part in range(1, relabels + 1)})


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
