"""Commands for writing, selecting and exchanging labels."""

from typing import Annotated, Literal

import typer

from nslabels.cli.calling import call
from nslabels.cli.options import (
    Adaptive,
    BatchSize,
    Compile,
    Device,
    Devices,
    Iteration,
    Json,
    KeepCrops,
    Precision,
    Root,
    Store,
    TopK,
    TopShare,
    Weight,
    number_or_word,
    option,
    rule,
)

app = typer.Typer()


@app.command(epilog="Example: nslabels infer photos/ --teacher resnet50.a1_in1k")
def infer(
    source: Annotated[str | None, typer.Argument(help="Images to add to the pool first.", show_default=False)] = None,
    teacher: Annotated[
        str | None, option(help="A stored model, timm name, hf-hub:owner/repo or folder. Default: the newest model.")
    ] = None,
    extend: Annotated[bool, option("--extend", help="Label only new images, into the newest iteration.")] = False,
    embeddings: Annotated[
        bool, option("--embeddings", help="Keep features too: for `similar`, `distance`, and finding near-copies.")
    ] = False,
    keep_crops: KeepCrops = False,
    top_k: TopK = 16,
    precision: Precision = "auto",
    device: Device = None,
    devices: Devices = None,
    batch_size: BatchSize = None,
    compile: Compile = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Label the pool and the val split as the next iteration. An unfinished run of the same teacher is resumed."""
    call("infer", locals())


@app.command(epilog='Example: nslabels query "conf > 0.3" --balance 130000')
def query(
    predicate: Annotated[
        str | None, typer.Argument(help="A SQL condition on the columns of `labels`.", show_default=False)
    ] = None,
    balance: Annotated[
        str | None,
        option(help="Samples for each class, or auto to follow the pool's estimated shares.", metavar="N|auto"),
    ] = None,
    max_repeat: Annotated[int | None, option(help="The most times that one image may appear.")] = None,
    align: Annotated[
        Literal["auto", "labeled", "equal"] | None,
        rule(help="Rescale the labels to the pool's estimated class shares, the labelled set's, or equal ones."),
    ] = None,
    in_domain: Annotated[
        bool, rule("--in-domain", help="Leave out foreign images, if there are many. It goes by `distance`.")
    ] = False,
    top_share: TopShare = None,
    adaptive: Adaptive = False,
    weight: Weight = None,
    iteration: Iteration = None,
    out: Annotated[str, option(help="Default: manifest.lance.", metavar="PATH")] = "manifest.lance",
    dry_run: Annotated[
        bool, option("--dry-run", help="Write nothing; estimate precision on val, here and at other thresholds.")
    ] = False,
    explain: Annotated[bool, option("--explain", help="Write nothing; print the SQL that would select.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Filter and balance the pool's labels into a manifest to train on."""
    call("query", locals() | {"balance": number_or_word(balance)})


@app.command("import", epilog="Example: nslabels import clip.parquet --classes classes.txt")
def import_(
    file: Annotated[str, typer.Argument(help="Parquet or CSV: `path`, and either `probs` or `label` and `conf`.")],
    classes: Annotated[str | None, option(help="The names for `probs`, one on each line.", metavar="FILE")] = None,
    add_missing: Annotated[bool, option("--add-missing", help="Add unknown paths to the pool, unread.")] = False,
    teacher: Annotated[str | None, option(help="What to call the model. Default: the file's name.")] = None,
    top_k: TopK = 16,
    root: Root = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Store another model's predictions as the next iteration."""
    call("import_", locals())


@app.command(epilog="Example: nslabels correct fixes.csv")
def correct(
    file: Annotated[str, typer.Argument(help="A table with `path`, and `label` or `reject`.")],
    root: Root = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Record people's labels and rejections, which override every teacher in later manifests."""
    call("correct", locals())


@app.command(epilog="Examples:\n\nnslabels export 2 labels.parquet\n\nnslabels export manifest.lance data --format hf")
def export(
    what: Annotated[str, typer.Argument(help="An iteration's number, a manifest, a relation or a SELECT statement.")],
    out: Annotated[str, typer.Argument(help="Where to write.")],
    format: Annotated[
        Literal["parquet", "csv", "hf"] | None,
        option(help="hf is a manifest with its images, for datasets.load_from_disk. Default: by the suffix."),
    ] = None,
    overwrite: Annotated[bool, option("--overwrite", help="Replace a file that is there.")] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Write an iteration, a manifest or a query as Parquet, CSV or a Hugging Face dataset."""
    call("export", locals())
