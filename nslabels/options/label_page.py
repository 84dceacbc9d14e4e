"""The options of the labelling page."""

from dataclasses import dataclass
from typing import Annotated

from nslabels.options.active import Backbone
from nslabels.options.base import Option, Options
from nslabels.options.shared import Device

PORT = 8650
VAL_FRACTION = 0.2
ENOUGH_VAL = 500  # images, which measure an accuracy to within about 3 points


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    """Label and review images in your browser. The page is served only to this machine.

    Each decision is saved as you make it, and the suggestions and the queue follow. It runs until you press Finish on
    the page, or Ctrl-C.
    """

    examples = ("nslabels label", "nslabels label --where \"path LIKE '%night%'\" --port 9000 --no-browser")

    port: Annotated[
        int | None,
        Option(f"The port to listen on. Default: {PORT}, or any free one if that is taken.", min=0, max=65535),
    ] = None
    browser: Annotated[bool, Option("Whether to open the page in a browser. Default: yes.")] = True
    where: Annotated[
        str | None, Option("A SQL condition on the columns of `images`. The queue offers only those that meet it.")
    ] = None
    model: Backbone = None
    val_fraction: Annotated[
        float | None,
        Option(
            "The share of the queue that is drawn at random and held out as val. "
            f"Default: {VAL_FRACTION}, until val has {ENOUGH_VAL} images, or 0 with --where.",
            min=0,
            max=1,
        ),
    ] = None
    device: Device = None
    wait: Annotated[
        bool,
        Option("Whether to return only when the page is finished with. If not, it is served meanwhile.", only="python"),
    ] = True
