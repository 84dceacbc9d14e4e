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
# repeatable. Compiling takes about 20 s for inference and 60 s for training, which on a CPU it makes no faster.
_WORTH_COMPILING = {("cpu", False): 2e13, ("cuda", False): 3e15, ("cuda", True): 3e15}


def count_flops(network: nn.Module, shape: tuple[int, int, int]) -> int:
    """The cost of one image's forward pass."""
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), counter:
        copy.deepcopy(network).eval()(torch.zeros(1, *shape))
    return counter.get_total_flops()


def worth_compiling(device: torch.device, precision: str, flops: float, *, training: bool) -> bool:
    if (device.type, precision, training) == ("cpu", "fp32", False):
        return False  # with batch norm folded, it is about as fast already
    return flops > _WORTH_COMPILING.get((device.type, training), float("inf"))


class Compiled:
    """A network that runs compiled, or eagerly where compiling fails. Make the first call from the main thread.

    Unless it is `frozen`, torch reuses the compiled code for any later network of the same architecture. With
    `graphs`, a GPU replays it as a CUDA graph, so each call overwrites the output of the one before.
    """

    def __init__(self, network: nn.Module, reporter: Reporter, *, frozen: bool, graphs: bool) -> None:
        self._network, self._reporter, self._frozen = network, reporter, frozen
        self._graphs = graphs and next(network.parameters()).is_cuda
        self._forward: Forward = torch.compile(network, dynamic=False, mode="reduce-overhead" if self._graphs else None)
        self._trials = 3 if self._graphs else 1  # a graph is recorded only after a call or two
        reporter.note("Compiling the model, which this job is long enough to repay.")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if not self._trials:
            return self._forward(x)
        try:
            # Imported here because it takes a second.
            from torch._inductor import config

            # Freezing packs the weights once, and fuses what follows a convolution into it.
            patch: Any = config.patch(freezing=self._frozen)
            with patch:
                output = self._forward(x)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no C++ compiler, no Triton, or a model that can't be traced
            self._reporter.note(f"Running without compilation, which failed: {first_line(error)}")
            self._forward, self._trials = self._network, 0
            return self._network(x)  # type: ignore[no-any-return]
        self._trials -= 1
        return output
