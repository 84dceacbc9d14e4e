"""The typer app, made from the declared options. Nothing slow is imported until a command runs."""

import inspect
import os
from dataclasses import MISSING
from typing import Annotated, Any, Literal

import typer

import nslabels
from nslabels.options.base import COMMANDS, Declaration, Options, declarations
from nslabels.options.shared import JobOptions
from nslabels.options.training import TrainingOptions

app = typer.Typer(
    help="Train an image classifier from a few labels and many unlabelled images.\n\n"
    "Start with `nslabels add FOLDER`, then `label`, `run` and `predict`. `nslabels demo` shows a run on digits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)

# The order and headings of the commands in `--help`.
_PANELS = {
    "Images and labels": "add label pick audit correct classes retire release undo",
    "Training": "run config demo",
    "Using a model": "eval predict export",
    "Looking at the results": "status report sql drift show similar",
    "Training step by step": "embed train infer import_ query",
    "Maintenance": "doctor verify gc",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nslabels {nslabels.__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _register(name: str, options: type[Options], panel: str) -> None:
    """Add the command for the function `name`. Typer reads a signature, so one is made from the declarations."""
    declared = [each for each in declarations(options) if each.option.only != "python"]

    def callback(**values: Any) -> None:
        given = {each.name: _parsed(each, values[each.name]) for each in declared if values[each.name] is not None}
        _call(name, given, as_json=values["json"])

    as_json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
    parameters = [_parameter(each, options) for each in declared]
    parameters.append(inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=as_json))
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    epilog = "\n\n".join(["Examples:", *options.examples])
    app.command(name.rstrip("_"), help=inspect.getdoc(options), epilog=epilog, rich_help_panel=panel)(callback)


def _parameter(declared: Declaration, options: type[Options]) -> inspect.Parameter:
    """Return typer's form of an option. One that is left out is None, so that a config file can supply it."""
    option = declared.option
    kind = _typer_type(declared)
    if declared.positional:
        info = typer.Argument(help=declared.help, metavar=option.metavar, show_default=False)
    else:
        # The command line must be able to turn off what a config file turns on.
        negatable = declared.default is not False or issubclass(options, TrainingOptions)
        flag = f"{declared.flag}/--no-{declared.flag[2:]}" if kind is bool and negatable else declared.flag
        mixed = "|".join(["N", *declared.choices]) if kind is str and declared.choices else None
        info = typer.Option(
            *option.flags or [flag],
            help=declared.help,
            metavar=option.metavar or mixed,
            rich_help_panel=options.group_titles.get(option.group or "", option.group),
            show_default=False,
        )
    default = inspect.Parameter.empty if declared.default is MISSING else option.cli_default
    annotation: Any = Annotated[kind | None, info]
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _typer_type(declared: Declaration) -> Any:
    """Return the one type that typer should parse. What may be either a number or a word is left as text."""
    if item := declared.item_kind:
        return list[item if item in (int, float) else str]  # type: ignore[misc]
    if str in declared.kinds or (declared.choices and int in declared.kinds):
        return str
    if declared.choices:
        return Literal[tuple(declared.choices)]
    return declared.kinds[0]


def _parsed(declared: Declaration, value: Any) -> Any:
    is_number = isinstance(value, str) and value.isdecimal() and int in declared.kinds and str not in declared.kinds
    return int(value) if is_number else value


def _call(name: str, given: dict[str, Any], *, as_json: bool) -> None:
    """Call the public function's own code with the options that were `given`, and print its result."""
    from nslabels.cli import render
    from nslabels.cli.progress import ProgressBars

    # Where torchrun's ranks share a job, the first speaks for all.
    is_job = name == "add" or issubclass(COMMANDS[name], JobOptions)
    shared = is_job and "devices" not in given and "TORCHELASTIC_RUN_ID" in os.environ
    quiet = shared and os.environ["RANK"] != "0"
    with ProgressBars() as bars:
        options = COMMANDS[name].from_given(given if quiet else given | {"progress": bars})
        if printer := render.own_printer(name):
            printer(options, as_json=as_json)
            return
        result = getattr(nslabels, name).__wrapped__(options)
    if not quiet:
        render.show(name, result, as_json=as_json, store=options.store)
    if not getattr(result, "ok", True):
        raise typer.Exit(1)


for _panel, _names in _PANELS.items():
    for _name in _names.split():
        _register(_name, COMMANDS[_name], _panel)
