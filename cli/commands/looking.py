"""Commands for looking at labels."""

from typing import Annotated, Literal

import typer

import nslabels
from nslabels.cli.calling import call
from nslabels.cli.options import Iteration, Json, Store, option

app = typer.Typer()


@app.command(
    epilog='Example: nslabels sql "SELECT label_a, label_b, count(*) FROM drift(1, 2) WHERE flipped GROUP BY ALL"'
)
def sql(
    query: Annotated[str, typer.Argument(help="A DuckDB SELECT statement.")],
    format: Annotated[Literal["table", "csv", "json", "parquet"], option(help="Default: table.")] = "table",
    manifest: Annotated[
        str | None, option(help="What `manifest` shows. Default: ./manifest.lance, else the newest.", metavar="PATH")
    ] = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Run one read-only SQL statement.

    The relations: images, labels, latest, drift(a, b), manifest, classes, iterations, models, manifests,
    runs, metrics, robustness, corrections, failures.
    """
    from nslabels.cli import formats

    formats.write(nslabels.sql(query, manifest=manifest, store=store), "object" if json else format)


@app.command(epilog="Example: nslabels drift 1 2")
def drift(
    a: Annotated[int | None, typer.Argument(help="The earlier iteration.", show_default=False)] = None,
    b: Annotated[int | None, typer.Argument(help="The later one. Default: the newest.", show_default=False)] = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Show how labels changed between two iterations or, with no arguments, the trend over all."""
    call("drift", locals())


@app.command(epilog="Example: nslabels show \"label = 'fox' AND flips > 0\" --order doubtful")
def show(
    predicate: Annotated[str, typer.Argument(help="A SQL condition on the columns of `labels`.")] = "true",
    order: Annotated[
        Literal["sample", "surest", "doubtful", "flips", "distance"],
        option(help="Which matches come first. Default: a fixed random sample."),
    ] = "sample",
    limit: Annotated[int, option(help="Default: 100.")] = 100,
    iteration: Iteration = None,
    out: Annotated[str, option(help="An .html or .png file. Default: show.html.", metavar="FILE")] = "show.html",
    store: Store = None,
    json: Json = False,
) -> None:
    """Make a contact sheet of the images that satisfy a predicate, with each one's label and history."""
    call("show", locals())


@app.command(epilog="Example: nslabels similar pool/0412.jpg --out near.png")
def similar(
    image: Annotated[str, typer.Argument(help="An id, a path in the store, or any image file.")],
    limit: Annotated[int, option(help="Default: 20.")] = 20,
    iteration: Annotated[int | None, option(help="Default: the newest with embeddings.")] = None,
    out: Annotated[str | None, option(help="Also write an .html or .png contact sheet.", metavar="FILE")] = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Find the images nearest to one, by the features that `infer --embeddings` kept."""
    call("similar", locals())


@app.command(epilog="Example: nslabels report --out report.html")
def report(
    out: Annotated[str, option(help="Default: report.html.", metavar="FILE")] = "report.html",
    store: Store = None,
    json: Json = False,
) -> None:
    """Write one HTML page with the verdict, charts, and galleries in which you can correct labels."""
    call("report", locals())
