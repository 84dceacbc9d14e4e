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
    from nslabels.overview import status
    from nslabels.relations.statement import sql
    from nslabels.selection.querying import query
    from nslabels.sources.adding import add
    from nslabels.trainer.digits import demo
    from nslabels.trainer.training import train
    from nslabels.vision.evaluation import eval
    from nslabels.vision.inference import infer

__all__ = [
    "Notice",
    "NslabelsError",
    "Progress",
    "add",
    "demo",
    "eval",
    "infer",
    "query",
    "sql",
    "status",
    "train",
]

# Lance otherwise warns on stderr of every table that it creates.
os.environ.setdefault("LANCE_LOG", "error")

_HOMES = {
    "add": "sources.adding",
    "demo": "trainer.digits",
    "eval": "vision.evaluation",
    "infer": "vision.inference",
    "query": "selection.querying",
    "sql": "relations.statement",
    "status": "overview",
    "train": "trainer.training",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'nslabels' has no attribute {name!r}")
        return getattr(import_module(f"nslabels.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
