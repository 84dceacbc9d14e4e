"""Options that several commands share."""

from typing import Annotated, Any, Literal

import typer


def option(*names: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


def rule(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, help=help, panel="Selection rules", metavar=metavar)


def number_or_word(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


Store = Annotated[
    str | None, option(help="A folder or s3://. Default: $NSLABELS_STORE, else ./nslabels.db.", metavar="URI")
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
Devices = Annotated[
    int | None, option(help="Processes to start here, each with a GPU or a share of the cores.", panel="Hardware")
]
Seed = Annotated[int, option(help="Default: 0.")]
TopShare = Annotated[float | None, rule(help="Keep this share of each class, the most confident first.")]
Adaptive = Annotated[bool, rule("--adaptive", help="A threshold for each class, lower for the hard ones.")]
Weight = Annotated[str | None, rule(help="How much each image counts in the loss, such as conf.", metavar="SQL")]
KeepCrops = Annotated[
    bool, option("--keep-crops", help="Store images at the teacher's size, so that later passes skip decoding.")
]
