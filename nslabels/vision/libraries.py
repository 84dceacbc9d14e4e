"""The compiled libraries that the image path can do without. Each is built for one kind of torch, and may not load."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch

from nslabels.errors import first_line


@dataclass(frozen=True)
class Library:
    """A module, or why it did not load."""

    module: Any
    failure: str | None = None
    consequence: str = ""  # and what to do about it


@cache
def torchcodec() -> Library:
    """Return `torchcodec.decoders`. Its default build needs CUDA 13's libraries, even to decode on a CPU."""
    try:
        decoders = import_module("torchcodec.decoders")
    except Exception as error:  # a missing shared library is an OSError or a RuntimeError
        return Library(
            None,
            f"torchcodec did not load ({first_line(error)})",
            "Pillow decodes JPEGs instead, on the CPU and more slowly. "
            f"Install the build of torchcodec that matches torch {torch.__version__}, from where that torch came.",
        )
    # The decoder is given files' bytes uncopied, and only reads them. Torch warns of that once in a process.
    with warnings.catch_warnings(action="ignore"):
        torch.frombuffer(b"\0", dtype=torch.uint8)
    return Library(decoders)


@cache
def resize_kernel() -> Library:
    """Return the module of the resize kernel, which needs Triton."""
    try:
        return Library(import_module("nslabels.vision.resize_kernel"))
    except Exception as error:
        return Library(
            None,
            f"Triton did not load ({first_line(error)})",
            "The GPU resizes each size of image by itself instead, more slowly. "
            f"Install the version of triton that torch {torch.__version__} asks for.",
        )


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide a converter's warnings, which a user can do nothing about. Its result is checked on real images."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # When torch.export fails, it prints the graph so far.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
