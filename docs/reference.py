"""Prints commands.md, from the declared options and the functions' results."""

import dataclasses
import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any, get_args

import typer.main

import nslabels
from nslabels.cli.commands import app
from nslabels.options.base import COMMANDS, Declaration, declarations

_INTRODUCTION = """\
# Command reference

`make docs` writes this page. Every command also takes `--store URI` (default: `$NSLABELS_STORE`, else `./nslabels.db`)
and `--json`, which prints the fields of its function's result as one object. Progress and notices go to stderr.
`nslabels --version` prints the version.
[Models](models.md#naming-a-model) says which model is the default, or *promoted*."""


def _spelling(declared: Declaration, parameter: Any) -> str:
    if declared.positional:
        name = declared.name.upper() + ".." * bool(declared.item_kind)
        return name if parameter.required else f"[{name}]"
    names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar or '|'.join(declared.choices) or 'VALUE'}"


def _result(name: str) -> str:
    """Describe what a command's function returns. Its annotation is resolved in the module that it imports."""
    module = next(word for word in inspect.unwrap(getattr(nslabels, name)).__code__.co_names if "." in word)
    returned = inspect.signature(getattr(import_module(module), name), eval_str=True).return_annotation
    return "; or ".join(
        ", ".join(f"`{field.name}`" for field in dataclasses.fields(kind))
        if dataclasses.is_dataclass(kind)
        else "a table"
        for kind in get_args(returned) or [returned]
    )


def _section(name: str, command: Any) -> Iterator[str]:
    options = COMMANDS[name]
    yield f"\n## {name.rstrip('_')}\n\n{inspect.getdoc(options)}\n"
    parameters = {parameter.name: parameter for parameter in command.params}
    shown = [each for each in declarations(options) if each.name in parameters and each.name != "store"]
    for group in sorted({each.option.group: None for each in shown}, key=bool):
        yield f"| {options.group_titles.get(group or '', group) or 'Takes'} | Meaning | Range |\n|---|---|---|"
        for each in shown:
            if each.option.group == group:
                cells = f"`{_spelling(each, parameters[each.name])}`", each.help, each.option.range
                yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
        yield ""
    yield f"`nslabels.{name}()` gives {_result(name)}."


def page() -> str:
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    sections = (_section(name, commands[name.rstrip("_")]) for name in sorted(COMMANDS))
    return "\n".join([_INTRODUCTION, *(line for section in sections for line in section)])


if __name__ == "__main__":
    print(page())
