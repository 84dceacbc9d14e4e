"""torch.compile, for the jobs that are long enough to repay it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nslabels.errors import first_line
from nslabels.progress import Reporter

Forward = Callable[[torch.Tensor], torch.Tensor]

# Forward FLOPs of a whole job above which compiling wins. Going by FLOPs rather than by a clock keeps runs
# repeatable. Compiling takes about 20 s for inference and 60 s for training.
_WORTH_COMPILING = {("cpu", False): 4e13, ("cpu", True): 4e13, ("cuda", False): 3e15, ("cuda", True): 3e15}


def count_flops(network: nn.Module, shape: tuple[int, int, int]) -> int:
    """The cost of one image's forward pass."""
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), counter:
        copy.deepcopy(network).eval()(torch.zeros(1, *shape))
    return counter.get_total_flops()


def worth_compiling(device: torch.device, flops: float, *, training: bool) -> bool:
    return flops > _WORTH_COMPILING.get((device.type, training), float("inf"))


class Compiled:
    """A network that runs compiled, or eagerly where compiling fails. Make the first call from one thread.

    Unless it is `frozen`, torch reuses the compiled code for any later network of the same architecture.
    """

    def __init__(self, network: nn.Module, reporter: Reporter, *, frozen: bool) -> None:
        self._network, self._reporter, self._frozen = network, reporter, frozen
        self._forward: Forward | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._forward is not None:
            return self._forward(x)
        self._reporter.note("Compiling the model, which this job is long enough to repay.")
        try:
            # Imported here because it takes a second.
            from torch._inductor import config

            # Freezing folds batch norm into the convolutions and packs their weights once.
            patch: Any = config.patch(freezing=self._frozen)
            with patch:
                self._forward = torch.compile(self._network, dynamic=False)
                return self(x)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no C++ compiler, no Triton, or a model that can't be traced
            self._reporter.note(f"Running without compilation, which failed: {first_line(error)}")
            self._forward = self._network
            return self(x)
