"""The options of the commands that record what people decide about images."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options
from nslabels.options.shared import Root


@dataclass(frozen=True)
class CorrectOptions(Options):
    """Record people's labels and rejections, which override every teacher in later manifests.

    A pool image gets its label with full confidence, and a labelled, val or test image gets a new true label. A
    rejected image is neither trained nor evaluated on. A later correction replaces an earlier one.
    """

    examples = ("nslabels correct fixes.csv",)

    file: Annotated[
        Location | Any,
        Option(
            "CSV, TSV, JSON Lines or Parquet with `path`, and `label` or `reject`. A row with no label and `reject` "
            "false takes a correction back. In Python, an Arrow, pandas or Polars table will do too."
        ),
    ]
    _: KW_ONLY
    root: Root = None


@dataclass(frozen=True)
class RetireOptions(Options):
    """Take images and their copies out of the pool. No file is deleted, and `add --as unlabeled` brings them back."""

    examples = ("nslabels retire pool/2019/",)

    paths: Annotated[Sequence[Location], Option("Files, folders, datasets or archives whose images to retire.")] = ()
    _: KW_ONLY
    where: Annotated[
        str | None, Option("A SQL condition on the columns of `images`. Given with paths, it narrows them.")
    ] = None
    dry_run: Annotated[bool, Option("Count the images and change nothing.")] = False

    def check(self) -> None:
        require(self.paths or self.where, "Say what to retire: give files or folders, or a condition with --where.")
