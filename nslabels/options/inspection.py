"""The options of the commands for looking at the labels."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options
from nslabels.options.shared import IterationNumber

Order = Literal["sample", "surest", "doubtful", "flips", "distance"]
Limit = Annotated[int, Option("How many images to show.", min=1, max=2000)]


@dataclass(frozen=True)
class StatusOptions(Options):
    """Show what the store holds, and where each model came from."""

    examples = ("nslabels status --json",)


@dataclass(frozen=True)
class DriftOptions(Options):
    """Show how labels changed between two iterations or, with no arguments, the trend over all.

    True labels are those of val, of corrections, and of pool images whose source named one of the classes.
    """

    examples = ("nslabels drift 1 2",)

    a: Annotated[int | None, Option("The earlier iteration.")] = None
    b: Annotated[int | None, Option("The later iteration. Default: the newest.")] = None

    def check(self) -> None:
        require(self.a is not None or self.b is None, "Give the earlier iteration too.")


@dataclass(frozen=True)
class ShowOptions(Options):
    """Make a contact sheet of the images that satisfy a predicate, with each one's label and history."""

    examples = ("nslabels show \"label = 'fox' AND flips > 0\" --order doubtful",)

    predicate: Annotated[
        str, Option("A SQL condition on the columns of `labels`, true labels included. Default: every image.")
    ] = "true"
    _: KW_ONLY
    order: Annotated[Order, Option("Which matches come first. Default: a fixed random sample.")] = "sample"
    limit: Limit = 100
    iteration: IterationNumber = None
    out: Annotated[
        Location | None,
        Option(
            "An .html or .png file to write. Default: show.html, or in Python none.",
            metavar="FILE",
            cli_default="show.html",
        ),
    ] = None


@dataclass(frozen=True)
class SimilarOptions(Options):
    """Find the images nearest to one in every split, by the cosine distance between their features.

    Images that have no features yet are embedded first.
    """

    examples = ("nslabels similar pool/0412.jpg --out near.png",)

    image: Annotated[Location | int, Option("An id, a path in the store, or any image file.")]
    _: KW_ONLY
    limit: Limit = 20
    model: Annotated[str | None, Option("Whose features to search. Default: the newest in the store.")] = None
    iteration: Annotated[int | None, Option("Whose embeddings to search. Default: the newest that has them.")] = None
    out: Annotated[Location | None, Option("Also write an .html or .png contact sheet.", metavar="FILE")] = None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """Write one HTML page with the verdict, charts, and galleries in which you can correct labels."""

    examples = ("nslabels report --out report.html",)

    out: Annotated[
        Location | None,
        Option(
            "An .html file to write. Default: report.html, or in Python none.",
            metavar="FILE",
            cli_default="report.html",
        ),
    ] = None
