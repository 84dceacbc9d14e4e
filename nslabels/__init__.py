"""A pseudo-label store and toolkit for Noisy Student training.

Each command is a function here, with the same name and options. They load on first use, so that a program
that only reads the store never waits for torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nslabels.errors import NslabelsError
from nslabels.progress import Notice, Progress

if TYPE_CHECKING:
    from nslabels.exchange.correct import correct
    from nslabels.exchange.export import export
    from nslabels.exchange.import_ import import_
    from nslabels.inspection.drift import drift
    from nslabels.inspection.report import report
    from nslabels.inspection.show import show
    from nslabels.inspection.similar import similar
    from nslabels.inspection.status import status
    from nslabels.maintenance.gc import gc
    from nslabels.maintenance.verify import verify
    from nslabels.relations.sql import sql
    from nslabels.selection.query import query
    from nslabels.sources.add import add
    from nslabels.sources.retire import retire
    from nslabels.trainer.digits import demo
    from nslabels.trainer.rounds.running import run
    from nslabels.trainer.training import train
    from nslabels.vision.dataset import ManifestDataset
    from nslabels.vision.eval import eval
    from nslabels.vision.infer import infer

__all__ = [
    "ManifestDataset",
    "Notice",
    "NslabelsError",
    "Progress",
    "add",
    "correct",
    "demo",
    "drift",
    "eval",
    "export",
    "gc",
    "import_",
    "infer",
    "query",
    "report",
    "retire",
    "run",
    "show",
    "similar",
    "sql",
    "status",
    "train",
    "verify",
]

# Lance otherwise warns on stderr of every table that it creates.
os.environ.setdefault("LANCE_LOG", "error")

_HOMES = {
    "ManifestDataset": "vision.dataset",
    "add": "sources.adding",
    "correct": "exchange.correcting",
    "demo": "trainer.digits",
    "drift": "inspection.drifting",
    "eval": "vision.evaluation",
    "export": "exchange.exporting",
    "gc": "upkeep.collecting",
    "import_": "exchange.importing",
    "infer": "vision.inference",
    "query": "selection.querying",
    "report": "inspection.reporting",
    "retire": "sources.retiring",
    "run": "trainer.rounds.running",
    "show": "inspection.showing",
    "similar": "inspection.neighbours",
    "sql": "relations.statement",
    "status": "overview",
    "train": "trainer.training",
    "verify": "upkeep.verifying",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'nslabels' has no attribute {name!r}")
        return getattr(import_module(f"nslabels.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
