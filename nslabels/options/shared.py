"""The options that commands of several groups share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from nslabels.options.base import Location, Option, Options

HARDWARE = "Hardware"
TOP_K = 16
Precision = Literal["auto", "fp32", "fp16", "bf16"]

BatchSize = Annotated[
    int | None,
    Option(
        "Images in one forward pass. Default: by the device and the image size.",
        HARDWARE,
        min=1,
        flags=("--batch-size", "-b"),
    ),
]
Compile = Annotated[
    bool | None,
    Option(
        "Whether to compile the model: with torch.compile or, for inference on a CPU, OpenVINO. Default: when the job "
        "is long enough to repay it.",
        HARDWARE,
        incidental=True,
    ),
]
Device = Annotated[
    str | None, Option("cpu, cuda, cuda:N or mps. Default: the best there is.", HARDWARE, incidental=True)
]
IterationNumber = Annotated[int | None, Option("Which iteration of labels to use. Default: the newest complete one.")]
KeepCrops = Annotated[
    bool,
    Option("Store each image at the teacher's size, so that later passes skip decoding.", HARDWARE, incidental=True),
]
Root = Annotated[
    Location | None,
    Option("The folder that relative paths start from. Default: whichever fits the store's images.", metavar="DIR"),
]
TopK = Annotated[int, Option("How many classes' probabilities to keep for each image.", min=1)]


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """The options of a command that runs a model."""

    precision: Annotated[
        Precision, Option("Default: auto, which is half precision where the hardware has it.", HARDWARE)
    ] = "auto"
    device: Device = None


@dataclass(frozen=True, kw_only=True)
class JobOptions(DeviceOptions):
    """The options of a long job, which several processes can share."""

    devices: Annotated[
        int | None,
        Option(
            "How many processes to start on this machine, each with a GPU or a share of the cores.",
            HARDWARE,
            min=1,
            incidental=True,
        ),
    ] = None
    compile: Compile = None
