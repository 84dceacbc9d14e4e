"""Choosing the device and the precision, and running under them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from nslabels.errors import NslabelsError, first_line, require
from nslabels.vision.hardware import hardware

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Each driver makes its file, whether or not torch can use the card.
_DRIVER_FILES = {"NVIDIA": "/dev/nvidiactl", "AMD": "/dev/kfd"}
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def pick_device(name: str | None) -> torch.device:
    """Return the device `name`, or else the best there is: CUDA, Apple's MPS, the CPU."""
    if name is None or name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
        if torch.cuda.is_available() and not _kernel_failure():
            name = "cuda"
    require(
        str(name).partition(":")[0] in ("cpu", "cuda", "mps"),
        f"--device must be auto, cpu, cuda, cuda:N or mps, not {name}.",
    )
    try:
        device = torch.zeros(1, device=name).device  # which fills in the index
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error).partition(". ")[0]
        hint = unusable_gpu() or "Try --device cpu."
        raise NslabelsError(f"Device {name} is not available here ({cause}). {hint}") from None
    if device.type == "cuda":  # Triton launches on the current GPU, and pinned memory takes room there
        torch.cuda.set_device(device)
    return device


def unusable_gpu() -> str | None:
    """Return why torch can't use this machine's GPU and what to do, if that is so."""
    maker = next((maker for maker, path in _DRIVER_FILES.items() if os.path.exists(path)), None)
    if maker is None or any(os.environ.get(name) in ("", "-1") for name in _HIDING_VARIABLES):
        return None
    platform, version = ("CUDA", torch.version.cuda) if maker == "NVIDIA" else ("ROCm", torch.version.hip)
    start = f"This machine has an {maker} GPU that torch {torch.__version__} can't use"
    if torch.cuda.is_available():
        # Only `auto` has tried the card. Trying it for a job that asked for the CPU would take its memory.
        failure = _kernel_failure() if _kernel_failure.cache_info().currsize else None
        return failure and f"{start}: {failure}. Free the card, or install a build of torch that supports it."
    if version is None:
        return f"{start}, since it was built without {platform}. Install a {platform} build of torch."
    return (
        f"{start}: it needs a driver for {platform} {version}, and access to the card. "
        "Update the driver, or install the build of torch that matches it."
    )


@cache
def _kernel_failure() -> str | None:
    """Return why no kernel runs on the current GPU. Torch lists a card that it has no code for as available."""
    try:
        torch.zeros(1, device="cuda").item()
    except RuntimeError as error:
        return first_line(error).rstrip(".")
    return None


def pick_precision(name: str, device: torch.device, *, training: bool = False) -> str:
    """Return `name`, or for `auto` the half precision that the hardware runs natively, if any."""
    return hardware(device).precision(training=training) if name == "auto" else name


def configure_backend(device: torch.device) -> None:
    """Set up the process for many passes of one shape."""
    hardware(device).configure()


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Run networks in `precision` for a while. What stays in fp32 really is fp32, and not TF32."""
    half = precision != "fp32"
    with hardware(device).true_fp32(), torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half):
        yield


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a small array to the device as float32 or int64, without waiting for the work that is queued there."""
    return hardware(device).upload(
        torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))
    )


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch for a while, and then give the caller's generators back as they were."""
    with forked_rng(device):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Put the generators of the host and the device back afterwards."""
    on_host = device.type == "cpu"
    with torch.random.fork_rng([] if on_host else [device], device_type="cuda" if on_host else device.type):
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the one generator that the device draws from."""
    hardware(device).seed(seed)
