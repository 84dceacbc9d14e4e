"""The options of the commands that measure and use a finished model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option
from nslabels.options.shared import BatchSize, DeviceOptions

ROBUSTNESS = "Robustness"


@dataclass(frozen=True)
class EvalOptions(DeviceOptions):
    """Measure accuracy and robustness on held-out images. Later models are compared with the first, image by image."""

    examples = ("nslabels eval teacher-1 student-1 --split test", "nslabels eval --corruptions --attack")

    models: Annotated[
        Sequence[str], Option("Names, as for `infer --teacher`. Default: the newest promoted model.")
    ] = ()
    _: KW_ONLY
    split: Annotated[Literal["val", "test"], Option("Which held-out images to use.")] = "val"
    data: Annotated[
        Location | None,
        Option(
            "A folder to use instead: class folders such as ImageNet-A's, where only those classes can be predicted; "
            "or ImageNet-C, CIFAR-10-C or ImageNet-P as published.",
            metavar="DIR",
        ),
    ] = None
    classes: Annotated[
        Location | None,
        Option("A file of class names for the numbers in a labels.npy. Default: CIFAR-10's.", metavar="FILE"),
    ] = None
    corruptions: Annotated[
        bool, Option("Measure the error under ImageNet-C's 15 corruptions at 5 severities, and mCE.", ROBUSTNESS)
    ] = False
    perturbations: Annotated[
        bool, Option("Measure how often the top class flips along sequences of small changes, and mFR.", ROBUSTNESS)
    ] = False
    attack: Annotated[bool, Option("Measure accuracy under FGSM and PGD.", ROBUSTNESS)] = False
    eps: Annotated[
        float | Sequence[float] | None,
        Option(
            "An attack's strength, on the 0 to 255 scale. Repeat it for more. Default: 2.", ROBUSTNESS, min=0, max=255
        ),
    ] = ()
    pgd_steps: Annotated[int, Option("How many steps PGD takes.", ROBUSTNESS, min=1)] = 10
    reference: Annotated[
        str | None,
        Option(
            "The model whose mCE and mFR are 100. Default: the first teacher, else the first model. On ImageNet-C it "
            "is AlexNet.",
            ROBUSTNESS,
        ),
    ] = None
    limit: Annotated[
        int | None,
        Option(
            "The most images to corrupt, perturb or attack. Default: 1,000, or all of a published set.",
            ROBUSTNESS,
            min=1,
        ),
    ] = None
    seed: Annotated[int, Option("Fixes that sample and the noise.", ROBUSTNESS, min=0)] = 0
    batch_size: BatchSize = None

    def check(self) -> None:
        require(self.data is not None or self.classes is None, "--classes goes with --data.")
