"""Shortening a command's imports, which are most of what a small one takes. It changes the whole process."""

import gc
import sys

_SQL_ONLY = ("status", "sql", "query", "drift")


class _NoPandas:
    """Arrow imports pandas if it can, only to ask whether a value is one of its types."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def quicken(command: str) -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    if command in _SQL_ONLY:
        sys.meta_path.insert(0, _NoPandas)
