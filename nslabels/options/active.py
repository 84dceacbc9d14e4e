"""The options of the commands that choose what a person should look at."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from nslabels.options.base import Location, Option, Options
from nslabels.options.inference import DEFAULT_BACKBONE
from nslabels.options.shared import Device

MAX_PICKS = 5000
MIN_SCORE = 0.05
LIKELY = 0.5  # the score from which a label is more likely wrong than right

Backbone = Annotated[
    str | None,
    Option(
        "The backbone whose features to use. Default: that of the store's newest features, unless it was trained "
        f"here, else {DEFAULT_BACKBONE}."
    ),
]
Out = Annotated[Location | None, Option("Also write a .csv file, to fill in and give to `correct`.", metavar="FILE")]
Overwrite = Annotated[bool, Option("Replace the file even if it may hold work that the store lacks.")]


@dataclass(frozen=True)
class PickOptions(Options):
    """Choose the pool images that are most worth labelling now. It needs no labels and no model.

    They cover the pool at first, and turn to the doubtful parts of it as labels come.
    """

    examples = ("nslabels pick 30 --out picks.csv", "nslabels pick 30 --where \"path LIKE '%night%'\"")

    n: Annotated[int, Option("How many images to choose.", min=1, max=MAX_PICKS)]
    _: KW_ONLY
    where: Annotated[
        str | None, Option("A SQL condition on the columns of `images`. Only those that meet it are chosen.")
    ] = None
    out: Out = None
    overwrite: Overwrite = False
    model: Backbone = None
    device: Device = None


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Options):
    """List given labels that are probably wrong, the likeliest first, each with a suggested class.

    It checks the labelled set, val, test and corrections, and changes none of them.
    """

    examples = ("nslabels audit --out issues.csv",)

    min_score: Annotated[
        float, Option("List the labels whose chance of being wrong is at least this. 0 lists all.", min=0, max=1)
    ] = MIN_SCORE
    out: Out = None
    overwrite: Overwrite = False
    model: Backbone = None
    device: Device = None
