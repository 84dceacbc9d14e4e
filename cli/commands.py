"""The commands and their help. Nothing slow is imported until one runs."""

from inspect import signature
from typing import Annotated, Any, Literal

import typer

import nslabels
from nslabels.cli.options import BatchSize, Compile, Device, Iteration, Json, Precision, Root, Store, TopK, option

app = typer.Typer(
    help="Noisy Student training with pseudo-labels that you can query.\n\n"
    "The loop: add images, train a teacher, infer labels, query a manifest, train a student, and again. "
    "`nslabels demo` shows it on digits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _run(command: str, arguments: dict[str, Any], *positional: Any) -> None:
    """Call the library function with the command's own arguments, and show what it returns."""
    from nslabels.cli import render
    from nslabels.cli.bars import Bars

    options = dict(arguments)
    as_json = options.pop("json")
    with Bars() as bars:
        function = getattr(nslabels, command)
        reporting = {"progress": bars} if "progress" in signature(function).parameters else {}
        result = function(*positional, **options, **reporting)
    render.show(command, result, as_json=as_json, store=options["store"])


@app.command(epilog="Example: nslabels demo --store demo.db")
def demo(
    seed: Annotated[int, option(help="Picks the labelled digits and seeds the training.")] = 0,
    device: Device = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Run the whole loop on digits that ship with nslabels, offline, and leave a store to explore."""
    _run("demo", locals())


def _source(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, help=help, panel="Lists, archives and datasets", metavar=metavar)


@app.command(
    epilog="Examples:\n\nnslabels add train/ --as labeled\n\nnslabels add list.csv --as labeled --val-fraction 0.2"
)
def add(
    source: Annotated[
        str,
        typer.Argument(
            help="A folder; a CSV, TSV, JSON Lines or Parquet list of paths; a zip or tar, or a folder of them; "
            "or a Hugging Face dataset: saved, as Parquet, or a hub name with --split."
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
    _run("add", locals())


def _learning(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Learning")


def _noise(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Noise")


@app.command(epilog="Examples:\n\nnslabels train --model resnet18.a1_in1k\n\nnslabels train manifest.lance --ratio 7")
def train(
    manifest: Annotated[str | None, typer.Argument(help="What `query` wrote.", show_default=False)] = None,
    model: Annotated[
        str | None,
        option(help="A timm name, stored model, hf-hub:owner/repo or folder. A student's default: as its teacher."),
    ] = None,
    init: Annotated[str | None, option(help="Starting weights: scratch, pretrained, or a model's name.")] = None,
    name: Annotated[str | None, option(help="What to call it. Default: teacher-N or student-N.")] = None,
    steps: Annotated[int | None, _learning(help="Default: by the number of distinct images.")] = None,
    img_size: Annotated[int | None, _learning(help="The input's side in pixels.")] = None,
    batch_size: BatchSize = None,
    lr: Annotated[float | None, _learning(help="AdamW's peak learning rate.")] = None,
    weight_decay: Annotated[float | None, _learning(help="Default: 0.05.")] = None,
    ema_decay: Annotated[float | None, _learning(help="Of the saved moving average; 0 saves the last weights.")] = None,
    ratio: Annotated[float | None, _learning(help="Pseudo-labelled images for each labelled one in a batch.")] = None,
    hard: Annotated[bool, _learning("--hard", help="Learn the teacher's top class, not its probabilities.")] = False,
    temperature: Annotated[float, _learning(help="Below 1 sharpens the teacher's probabilities. Default: 1.")] = 1.0,
    smoothing: Annotated[float, _learning(help="For true and hard labels. Default: 0.1.")] = 0.1,
    drop: Annotated[float | None, _noise(help="Dropout. Default: 0.2.")] = None,
    drop_path: Annotated[float | None, _noise(help="Stochastic depth. Default: 0.1.")] = None,
    aug: Annotated[bool, _noise("--aug/--no-aug", help="--no-aug turns off all input noise not named.")] = True,
    ops: Annotated[int | None, _noise(help="RandAugment ops for each image. Default: 2.")] = None,
    magnitude: Annotated[float | None, _noise(help="An op's greatest strength, 0 to 10.")] = None,
    color: Annotated[bool | None, _noise("--color/--no-color", help="Turn off if colour tells classes apart.")] = None,
    hflip: Annotated[float | None, _noise(help="Probability; 0 if mirroring changes a class. Default: 0.5.")] = None,
    vflip: Annotated[float | None, _noise(help="Probability of an upside-down flip. Default: 0.")] = None,
    min_crop: Annotated[float | None, _noise(help="The least share of the area that a crop keeps.")] = None,
    shift: Annotated[float | None, _noise(help="How far a crop may stray, as a share of the side.")] = None,
    cutout: Annotated[float | None, _noise(help="The greyed square's largest side, as a share.")] = None,
    seed: Annotated[int, option(help="Default: 0.")] = 0,
    precision: Precision = "auto",
    device: Device = None,
    compile: Compile = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Train a teacher on the labelled images or, given a manifest, a noised student.

    What you leave out is picked from the data and the device. A student takes its teacher's flips and colour setting.
    """
    _run("train", locals())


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
    top_k: TopK = 16,
    precision: Precision = "auto",
    device: Device = None,
    batch_size: BatchSize = None,
    compile: Compile = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Label the pool and the val split as the next iteration. An unfinished run of the same teacher is resumed."""
    _run("infer", locals())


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
    iteration: Iteration = None,
    out: Annotated[str, option(help="Default: manifest.lance.", metavar="PATH")] = "manifest.lance",
    dry_run: Annotated[
        bool, option("--dry-run", help="Write nothing; estimate precision on val, here and at other thresholds.")
    ] = False,
    store: Store = None,
    json: Json = False,
) -> None:
    """Filter and balance the pool's labels into a manifest to train on."""
    _run("query", locals() | {"balance": int(balance) if balance and balance.isdecimal() else balance})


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
    corrections, failures.
    """
    from nslabels.cli import formats

    formats.write(nslabels.sql(query, manifest=manifest, store=store), "object" if json else format)


@app.command("eval", epilog="Example: nslabels eval teacher-1 student-1 --split test")
def evaluate(
    models: Annotated[list[str] | None, typer.Argument(help="Default: the newest model.", show_default=False)] = None,
    split: Annotated[Literal["val", "test"], option(help="Default: val.")] = "val",
    precision: Precision = "auto",
    device: Device = None,
    batch_size: BatchSize = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Measure accuracy on held-out images. Later models are compared with the first, image by image."""
    options = dict(locals())
    _run("eval", options, *options.pop("models") or [])


@app.command(epilog="Example: nslabels status --json")
def status(store: Store = None, json: Json = False) -> None:
    """Show what the store holds, and where each model came from."""
    _run("status", locals())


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
    _run("import_", locals())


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
    _run("export", locals())


@app.command(epilog="Example: nslabels correct fixes.csv")
def correct(
    file: Annotated[str, typer.Argument(help="A table with `path`, and `label` or `reject`.")],
    root: Root = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Record people's labels and rejections, which override every teacher in later manifests."""
    _run("correct", locals())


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
    _run("retire", options, *options.pop("paths") or [])


@app.command(epilog="Example: nslabels drift 1 2")
def drift(
    a: Annotated[int | None, typer.Argument(help="The earlier iteration.", show_default=False)] = None,
    b: Annotated[int | None, typer.Argument(help="The later one. Default: the newest.", show_default=False)] = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Show how labels changed between two iterations or, with no arguments, the trend over all."""
    _run("drift", locals())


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
    _run("show", locals())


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
    _run("similar", locals())


@app.command(epilog="Example: nslabels report --out report.html")
def report(
    out: Annotated[str, option(help="Default: report.html.", metavar="FILE")] = "report.html",
    store: Store = None,
    json: Json = False,
) -> None:
    """Write one HTML page with the verdict, charts, and galleries in which you can correct labels."""
    _run("report", locals())
