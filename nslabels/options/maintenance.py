"""The options of the commands that check the store and reclaim its space."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from nslabels.errors import require
from nslabels.options.base import Option, Options


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    """Check that every table, manifest and model is there, unchanged. It writes nothing, and exits with 1 if not."""

    examples = ("nslabels verify --images",)

    images: Annotated[bool, Option("Also read every image, and check its hash.")] = False


@dataclass(frozen=True)
class GcOptions(Options):
    """Show the space that unfinished work and old versions take, and with --yes reclaim it.

    No model, image or decision is ever removed, nor anything that a running command may be using.
    """

    examples = ("nslabels gc", "nslabels gc 1 2 3 --manifests --yes")

    iterations: Annotated[
        Sequence[int], Option("Complete iterations to remove too. One that a manifest needs is kept.")
    ] = ()
    _: KW_ONLY
    manifests: Annotated[
        bool, Option("Give up those iterations' manifests with them. They can't be trained on again.")
    ] = False
    crops: Annotated[bool, Option("Also remove what --keep-crops has stored.")] = False
    features: Annotated[bool, Option("Also remove cached features. `embed` can compute them again.")] = False
    idle: Annotated[
        float, Option("Spare unfinished work that has changed in this many minutes, since it may be resumed.", min=0)
    ] = 15.0
    yes: Annotated[bool, Option("Really remove it.", flags=("--yes", "-y"))] = False

    def check(self) -> None:
        require(self.iterations or not self.manifests, "--manifests goes with the numbers of the iterations to remove.")
