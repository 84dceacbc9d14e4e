"""Options that several commands share."""

from typing import Annotated, Any, Literal

import typer


def option(*names: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


Store = Annotated[
    str | None, option(help="The store's folder. Default: $NSLABELS_STORE, else ./nslabels.db.", metavar="URI")
]
Json = Annotated[bool, option("--json", help="Print the result as one JSON object.")]
Device = Annotated[str | None, option(help="cpu, cuda, cuda:N or mps. Default: the best there is.", panel="Hardware")]
Precision = Annotated[
    Literal["auto", "fp32", "fp16", "bf16"],
    option(help="Default: auto, which is half precision where the hardware has it.", panel="Hardware"),
]
Compile = Annotated[
    bool | None,
    option("--compile/--no-compile", help="Default: when the job is long enough to repay it.", panel="Hardware"),
]
BatchSize = Annotated[
    int | None, option("--batch-size", "-b", help="Images at a time. Default: by device and size.", panel="Hardware")
]
TopK = Annotated[int, option(help="Classes whose probabilities are kept for each image. Default: 16.")]
Root = Annotated[str | None, option(help="Where relative paths start. Default: whatever fits.", metavar="DIR")]
Iteration = Annotated[int | None, option(help="Default: the newest complete one.")]
