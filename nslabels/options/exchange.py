"""The options of the commands that bring predictions in and write results out."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from nslabels.options.base import Location, Option, Options
from nslabels.options.shared import TOP_K, Root, TopK

Format = Literal["parquet", "csv", "hf"]


@dataclass(frozen=True)
class ImportOptions(Options):
    """Store another model's predictions as the next iteration. The whole file is checked before anything is written."""

    examples = ("nslabels import clip.parquet --classes classes.txt",)

    file: Annotated[
        Location | Any,
        Option(
            "Parquet, CSV or JSON Lines with `path`, and either `probs` or `label` and `conf`. In Python, an Arrow, "
            "pandas or Polars table will do too."
        ),
    ]
    _: KW_ONLY
    classes: Annotated[
        Location | None,
        Option(
            "A file of class names, one on each line, in the order of `probs`. For `label` and `conf` the default is "
            "the labelled images' classes, or else the labels that occur.",
            metavar="FILE",
        ),
    ] = None
    add_missing: Annotated[
        bool, Option("Add unknown paths to the pool, without reading them until their pixels are needed.")
    ] = False
    teacher: Annotated[str | None, Option("What to call the model. Default: the file's name.")] = None
    top_k: TopK = TOP_K
    root: Root = None


@dataclass(frozen=True)
class ExportOptions(Options):
    """Write an iteration, a manifest or a query as Parquet, CSV or a Hugging Face dataset."""

    examples = ("nslabels export 2 labels.parquet", "nslabels export manifest.lance data --format hf")

    what: Annotated[Location | int, Option("An iteration's number, a manifest, a relation or a SELECT statement.")]
    out: Annotated[Location, Option("Where to write. The file appears whole or not at all.")]
    _: KW_ONLY
    format: Annotated[
        Format | None,
        Option("hf is a manifest with its images and targets, for datasets.load_from_disk. Default: by the suffix."),
    ] = None
    overwrite: Annotated[bool, Option("Replace a file that is there.")] = False
