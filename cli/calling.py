"""From a command to the library function of the same name, and from its result to the screen."""

import os
from inspect import signature
from typing import Any

import nslabels


def call(command: str, arguments: dict[str, Any], *positional: Any) -> Any:
    from nslabels.cli import render
    from nslabels.cli.bars import Bars

    options = dict(arguments)
    as_json = options.pop("json")
    # Where torchrun's ranks share a job, the first speaks for all.
    quiet = options.get("devices", 1) is None and "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
    with Bars() as bars:
        function = getattr(nslabels, command)
        reporting = {"progress": bars} if "progress" in signature(function).parameters and not quiet else {}
        result = function(*positional, **options, **reporting)
    if not quiet:
        render.show(command, result, as_json=as_json, store=options["store"])
    return result
