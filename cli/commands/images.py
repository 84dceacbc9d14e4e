"""Commands for adding images, and taking them out."""

from typing import Annotated, Any, Literal

import typer

from nslabels.cli.calling import call
from nslabels.cli.options import (
    Json,
    Store,
    option,
)

app = typer.Typer()


def _source(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, help=help, panel="Lists, archives and datasets", metavar=metavar)


@app.command(
    epilog="Examples:\n\nnslabels add train/ --as labeled\n\nnslabels add list.csv --as labeled --val-fraction 0.2"
)
def add(
    source: Annotated[
        str,
        typer.Argument(
            help="A folder, here or on S3; a CSV, TSV, JSON Lines or Parquet list of paths; a zip or tar, "
            "or a folder of them; or a Hugging Face dataset: saved, as Parquet, or a hub name with --split."
        ),
    ],
    as_: Annotated[
        Literal["labeled", "unlabeled", "val", "test"] | None,
        option("--as", help="What the images are for. Default: unlabeled. Known images move only if this is given."),
    ] = None,
    val_fraction: Annotated[float | None, option(help="Hold out this share of each class as val.")] = None,
    group: Annotated[str | None, option(help="Hold out whole values of this column.", metavar="COLUMN")] = None,
    split: Annotated[str | None, _source(help="Which of the source's own splits to read.")] = None,
    config: Annotated[str | None, _source(help="Which configuration of a dataset to read.")] = None,
    streaming: Annotated[bool, _source("--streaming", help="Read a hub dataset without caching it.")] = False,
    image_column: Annotated[str | None, _source(help="Default: found by its type or name.")] = None,
    label_column: Annotated[str | None, _source(help="Default: found by its type or name.")] = None,
    classes: Annotated[str | None, _source(help="Names for labels that are numbers from 0.", metavar="FILE")] = None,
    root: Annotated[str | None, _source(help="Where a list's paths start. Default: its folder.", metavar="DIR")] = None,
    skip_missing: Annotated[bool, _source("--skip-missing", help="Record missing files as failures.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Register images. Labelled folders have one sub-folder for each class. Run it again to add what is new."""
    call("add", locals())


@app.command(epilog="Example: nslabels retire pool/2019/")
def retire(
    paths: Annotated[list[str] | None, typer.Argument(help="Files or folders.", show_default=False)] = None,
    where: Annotated[str | None, option(help="A SQL condition on the columns of `images`.")] = None,
    dry_run: Annotated[bool, option("--dry-run", help="Count the images and change nothing.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Take images out of the pool. No file is deleted, and `add --as unlabeled` brings them back."""
    options = dict(locals())
    call("retire", options, *options.pop("paths") or [])
