"""Commands for looking after the store."""

from typing import Annotated

import typer

from nslabels.cli.calling import call
from nslabels.cli.options import Json, Store, option

app = typer.Typer()


@app.command(epilog="Example: nslabels status --json")
def status(store: Store = None, json: Json = False) -> None:
    """Show what the store holds, and where each model came from."""
    call("status", locals())


@app.command(epilog="Example: nslabels verify --images")
def verify(
    images: Annotated[bool, option("--images", help="Also read every image, and check its hash.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Check the digests of every table, manifest and model. Exits with 1 if any is damaged."""
    if not call("verify", locals()).ok:
        raise typer.Exit(1)


@app.command(epilog="Examples:\n\nnslabels gc\n\nnslabels gc 1 2 3 --manifests --yes")
def gc(
    iterations: Annotated[
        list[int] | None, typer.Argument(help="Complete iterations to remove too.", show_default=False)
    ] = None,
    manifests: Annotated[bool, option("--manifests", help="Give up those iterations' manifests with them.")] = False,
    crops: Annotated[bool, option("--crops", help="Also remove what --keep-crops has stored.")] = False,
    idle: Annotated[
        float, option(help="Spare unfinished work that has changed in this many minutes. Default: 15.")
    ] = 15.0,
    yes: Annotated[bool, option("--yes", "-y", help="Really remove it.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Show the space that unfinished work and old versions take, and with --yes reclaim it."""
    options = dict(locals())
    call("gc", options, *options.pop("iterations") or [])
