"""The options of the command that examines the machine."""

from dataclasses import dataclass
from typing import Annotated

from nslabels.options.base import Option
from nslabels.options.shared import HARDWARE, BatchSize, DeviceOptions


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(DeviceOptions):
    """Show the devices, check each fast path against the plain one, and time reading, decoding and the model.

    It uses the store's images, or made-up ones if there are none, and changes nothing. It exits with 1 if the device
    does not give the CPU's answers.
    """

    examples = ("nslabels doctor", "nslabels doctor --model resnet50.a1_in1k --compile")

    model: Annotated[
        str | None,
        Option("A name, as for `infer --teacher`. Default: the store's default model, or else an untrained ResNet-18."),
    ] = None
    batch_size: BatchSize = None
    compile: Annotated[bool, Option("Also check and time the compiled model, which can take a minute.", HARDWARE)] = (
        False
    )
