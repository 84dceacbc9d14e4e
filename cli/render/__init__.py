"""Each command's result in words: what it wrote, and what to run next.

A command's renderer is the function of its name, in the module that has the name of its options' module.
"""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

from nslabels.cli.output import escaped_stdout, print_json, shell_line
from nslabels.options.base import COMMANDS, Location


def show(command: str, result: Any, *, as_json: bool, store: Location | None) -> None:
    """Print a command's result, followed by the commands that its renderer suggests."""
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "html"})
        return
    store_flag = ["--store", os.fspath(store)] if store else []
    with escaped_stdout():
        following = getattr(_module(command), command)(result)
        lines = [shell_line(["nslabels", *words, *store_flag]) for words in following]
        if lines:
            print(f"Next: {lines[0]}" if len(lines) == 1 else "\n  ".join(["Next:", *lines]))
        if last_line := getattr(_module(command), f"last_line_of_{command}", None):
            print(last_line(result))


def own_printer(command: str) -> Any:
    """Return `print_COMMAND` for a command that prints as it works, and otherwise None."""
    return getattr(_module(command), f"print_{command}", None)


def _module(command: str) -> ModuleType:
    group = COMMANDS[command].__module__.rpartition(".")[2]
    return import_module(f"{__name__}.{group}")
