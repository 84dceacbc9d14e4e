"""Choosing the device and the precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from nslabels.errors import NslabelsError, first_line, require

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def pick_device(name: str | None) -> torch.device:
    """`name`, or else the best there is: CUDA, Apple's MPS, the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    require(
        str(name).partition(":")[0] in ("cpu", "cuda", "mps"),
        f"--device must be auto, cpu, cuda, cuda:N or mps, not {name}.",
    )
    try:
        return torch.empty(0, device=name).device  # which fills in the index
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error).partition(". ")[0]
        raise NslabelsError(f"Device {name} is not available here ({cause}). Try --device cpu.") from None


def pick_precision(name: str, device: torch.device, *, training: bool = False) -> str:
    """`name`, or for `auto` the half precision that the hardware runs natively, if any."""
    if name != "auto":
        return name
    if device.type == "cuda":
        # fp16 is ten times closer to fp32, but gradients need the range of bf16.
        return "bf16" if training and torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    if device.type == "mps":
        return "fp32" if training else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the system: getting them again costs a fifth of it."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, size in ((trim_threshold, 1 << 30), (top_pad, 64 << 20), (mmap_threshold, 256 << 20)):
            ctypes.CDLL(None).mallopt(setting, size)


def configure_backend(device: torch.device) -> None:
    """Set up the process for many passes of one shape."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    else:
        _keep_freed_memory()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half)


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy small arrays to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch for a while, and then give the caller's generators back as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        yield


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the one generator that the device draws from. `torch.manual_seed` does all, and is slow."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
