"""The options of the commands that measure and use a finished model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, as_tuple
from nslabels.options.images import SOURCES, AddOptions
from nslabels.options.shared import BatchSize, Compile, DeviceOptions

OTHER_DATA = "Images outside the store"
ROBUSTNESS = "Robustness"
DEFAULT_EPS = 2.0
_AS_FOR_ADD = ("classes", "image_column", "label_column", "labels_from", "class_level", "label_pattern", "root")

Copy = Annotated[bool, Option("Fill class folders with copies of the files, instead of symbolic links to them.")]


@dataclass(frozen=True)
class EvalOptions(DeviceOptions):
    """Measure accuracy and robustness on held-out images. Later models are compared with the first, image by image."""

    examples = (
        "nslabels eval teacher-1 student-1 --split test",
        "nslabels eval --data labels.csv",
        "nslabels eval --corruptions --attack",
    )

    models: Annotated[
        Sequence[str], Option("Names, as for `infer --teacher`. Default: the store's default model.")
    ] = ()
    _: KW_ONLY
    split: Annotated[Literal["val", "test"], Option("Which held-out images to use.")] = "val"
    data: Annotated[
        Location | None,
        Option(
            "Labelled images to use instead, which are not added to the store: a folder, list or archive as for `add`; "
            "or ImageNet-C, CIFAR-10-C or ImageNet-P as published.",
            OTHER_DATA,
            metavar="SOURCE",
        ),
    ] = None
    classes: Annotated[
        Location | None,
        Option(
            "A file of class names, for labels that are numbers from 0. For a labels.npy the default is CIFAR-10's.",
            OTHER_DATA,
            metavar="FILE",
        ),
    ] = None
    image_column: Annotated[str | None, Option("A list's column of paths, as for `add`.", OTHER_DATA)] = None
    label_column: Annotated[str | None, Option("A list's column of labels, as for `add`.", OTHER_DATA)] = None
    labels_from: Annotated[
        Location | None, Option("Where the labels are, as for `add`.", OTHER_DATA, metavar="WHERE")
    ] = None
    class_level: Annotated[int | None, Option("Which folder names the class, as for `add`.", OTHER_DATA)] = None
    label_pattern: Annotated[
        str | None, Option("Finds the class in a file's name, as for `add`.", OTHER_DATA, metavar="REGEX")
    ] = None
    root: Annotated[
        Location | None, Option("The folder that a list's relative paths start from.", OTHER_DATA, metavar="DIR")
    ] = None
    restrict_classes: Annotated[
        bool | None,
        Option(
            "Let a model choose only among the data's classes, as on ImageNet-A. Default: only for ImageNet models.",
            OTHER_DATA,
        ),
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
    compile: Compile = None

    @property
    def strengths(self) -> list[float]:
        """Return the attack's strengths. There are none if no attack is asked for."""
        return list(dict.fromkeys(as_tuple(self.eps))) or ([DEFAULT_EPS] if self.attack else [])

    def check(self) -> None:
        if self.data is not None:
            AddOptions(self.data, **{name: getattr(self, name) for name in _AS_FOR_ADD})  # which checks them
            return
        for name in (*_AS_FOR_ADD, "restrict_classes"):
            require(getattr(self, name) is None, f"--{name.replace('_', '-')} goes with --data.")


@dataclass(frozen=True)
class PredictOptions(DeviceOptions):
    """Classify images. Nothing is added to the store, and no image is moved or changed."""

    examples = (
        "nslabels predict photos/ --out labels.csv",
        "nslabels predict a.jpg b.jpg --model path/to/a/model",
        "nslabels predict photos/ --out sorted/ --min-precision 0.98",
    )

    sources: Annotated[
        Sequence[Location | Any], Option("Image files, or anything that `add` takes: folders, lists or archives.")
    ] = ()
    _: KW_ONLY
    model: Annotated[
        str | None,
        Option(
            "A stored model, a model's folder (which needs no store) or a pretrained one. Default: the store's default "
            "model."
        ),
    ] = None
    out: Annotated[
        Location | None,
        Option(
            "FILE.csv, FILE.parquet, or a new FOLDER/ to sort the images into by class. Default: print the rows.",
            metavar="PATH",
        ),
    ] = None
    top_k: Annotated[int, Option("How many of the likeliest classes to give for each image.", min=1)] = 3
    min_precision: Annotated[
        float | None,
        Option(
            "The share of accepted labels that must be right, such as 0.98. A confidence threshold that keeps this "
            "with 95% confidence is found on held-out images, and labels below it are marked for review.",
            above=0,
            below=1,
            metavar="P",
        ),
    ] = None
    val_data: Annotated[
        Location | None,
        Option("A labelled folder or list to find the threshold on. Default: the store's val.", metavar="SOURCE"),
    ] = None
    copy: Copy = False
    overwrite: Annotated[bool, Option("Replace a CSV or Parquet file that is there.")] = False
    split: Annotated[str | None, Option("Which of the source's own splits to read.", SOURCES)] = None
    config: Annotated[str | None, Option("Which configuration of a dataset to read.", SOURCES)] = None
    streaming: Annotated[bool, Option("Read a hub dataset as it arrives, as for `add`.", SOURCES)] = False
    image_column: Annotated[str | None, Option("The column of images or paths, as for `add`.", SOURCES)] = None
    root: Annotated[
        Location | None, Option("The folder that a list's relative paths start from.", SOURCES, metavar="DIR")
    ] = None
    batch_size: BatchSize = None
    compile: Compile = None

    def check(self) -> None:
        require(self.sources, "Say what to classify: give image files, a folder, a list or an archive.")
        require(self.val_data is None or self.min_precision, "--val-data goes with --min-precision.")
