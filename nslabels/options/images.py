"""The options of the commands that add images."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options

SOURCES = "Lists, archives and datasets"
Split = Literal["labeled", "unlabeled", "val", "test"]


@dataclass(frozen=True)
class AddOptions(Options):
    """Register images. A labelled folder has one sub-folder for each class. Run it again to add what is new."""

    examples = ("nslabels add train/ --as labeled", "nslabels add list.csv --as labeled --val-fraction 0.2")

    source: Annotated[
        Location | Any,
        Option(
            "A folder, here or on S3; a CSV, TSV, JSON Lines or Parquet list of paths; a zip or tar, or a folder of "
            "them; or a Hugging Face dataset: saved, as Parquet, a hub name with --split, or in Python the object."
        ),
    ]
    _: KW_ONLY
    as_: Annotated[
        Split | None, Option("What the images are for. Default: unlabeled. Known images move only if this is given.")
    ] = None
    val_fraction: Annotated[
        float | None, Option("The share of each class of a labelled source to hold out as val.", above=0, below=1)
    ] = None
    group: Annotated[
        str | None,
        Option(
            "A metadata column whose values are held out whole. No image that shares a held-out value is trained on.",
            metavar="COLUMN",
        ),
    ] = None
    split: Annotated[str | None, Option("Which of the source's own splits to read.", SOURCES)] = None
    config: Annotated[str | None, Option("Which configuration of a dataset to read.", SOURCES)] = None
    streaming: Annotated[bool, Option("Read a hub dataset as it arrives, without caching it.", SOURCES)] = False
    image_column: Annotated[
        str | None, Option("The column of images or paths. Default: found by its type or name.", SOURCES)
    ] = None
    label_column: Annotated[
        str | None, Option("The column of labels. Default: found by its type or name.", SOURCES)
    ] = None
    classes: Annotated[
        Location | None,
        Option("A file of class names, one on each line, for labels that are numbers from 0.", SOURCES, metavar="FILE"),
    ] = None
    root: Annotated[
        Location | None,
        Option("The folder that a list's relative paths start from. Default: the list's own.", SOURCES, metavar="DIR"),
    ] = None
    skip_missing: Annotated[
        bool, Option("Record a list's missing files as failures, instead of refusing the list.", SOURCES)
    ] = False

    def check(self) -> None:
        require(
            self.val_fraction is None or self.as_ == "labeled",
            "--val-fraction holds out part of a labelled source: add --as labeled.",
        )
        require(
            self.group is None or self.val_fraction or self.as_ in ("val", "test"),
            "--group says what to hold out whole: use it with --val-fraction, --as val or --as test.",
        )
