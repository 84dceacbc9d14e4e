"""Prints commands.md, from the commands and their functions."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer.main

import nslabels
from nslabels.cli.commands import app

_INTRODUCTION = """\
# Command reference

`make docs` writes this page. Every command also takes `--store URI` (default: `$NSLABELS_STORE`, else `./nslabels.db`)
and `--json`, which prints the fields of its function's result as one object. Progress and notices go to stderr."""


def _spelling(parameter: Any, hint: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.name.upper() + ".." * (parameter.nargs != 1)
        return name if parameter.required else f"[{name}]"
    names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    choices = [word for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for word in get_args(kind)]
    value = parameter.metavar or "|".join(choices) or "VALUE"
    return names if parameter.is_flag else f"{names} {value}"


def _section(name: str, command: Any) -> Iterator[str]:
    yield f"\n## {name}\n\n{inspect.cleandoc(command.help)}\n"
    if parameters := [parameter for parameter in command.params if parameter.name not in ("store", "json")]:
        yield "| Takes | Meaning |\n|---|---|"
        hints = get_type_hints(command.callback)
        for parameter in parameters:
            cells = f"`{_spelling(parameter, hints[parameter.name])}`", parameter.help
            yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
        yield ""
    function = getattr(nslabels, name.replace("import", "import_"))
    returned = inspect.signature(function).return_annotation
    results = [
        ", ".join(f"`{field.name}`" for field in dataclasses.fields(kind))
        if dataclasses.is_dataclass(kind)
        else "a table"
        for kind in get_args(returned) or [returned]
    ]
    yield f"`nslabels.{function.__name__}()` gives {'; or '.join(results)}."


def page() -> str:
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    return "\n".join([_INTRODUCTION, *(line for name in commands for line in _section(name, commands[name]))])


if __name__ == "__main__":
    print(page())
