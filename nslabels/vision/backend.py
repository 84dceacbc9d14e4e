"""A classifier's network in the form that inference runs: from pixels to outputs, folded, in its precision."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.utils.flop_counter import FlopCounterMode

from nslabels.errors import first_line
from nslabels.progress import Reporter
from nslabels.vision import winograd
from nslabels.vision.device import DTYPES
from nslabels.vision.preprocessing import Normalize, Preprocessing

# How deep the middle features are. The last ones have learnt to put every image near some class, foreign or not.
_MIDDLE = 0.7


def inference_copy(
    network: nn.Module, view: Preprocessing, device: torch.device, precision: str, head: list[nn.Module]
) -> nn.Module:
    """Return a copy of a network that takes pixels on the 0 to 255 scale."""
    whole = nn.Sequential(Normalize(view), network)
    in_head = {module for part in head for module in part.modules()}
    head_names = {name for name, module in whole.named_modules() if module in in_head}
    served: Any = folded(whole, view.size).requires_grad_(False)
    for name, module in list(served.named_modules()) if precision != "fp32" else ():
        if name in head_names and isinstance(module, nn.Conv2d | nn.Linear):
            served.set_submodule(name, _FullPrecision(module))
        elif type(module) in (nn.Conv2d, nn.Linear):
            module.to(DTYPES[precision])  # or autocast converts the weights again for every batch
    result: nn.Module = served.to(device, memory_format=torch.channels_last)
    if (device.type, precision) == ("cpu", "fp32"):
        winograd.use_in(result)
    return result


class WithFeatures(nn.Module):
    """Gives one row for each image: its logits, the `width` features before them, and its pooled middle features."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.width = network, getattr(network, "head_hidden_size", None) or network.num_features
        levels = len(getattr(network, "feature_info", [])) if hasattr(network, "forward_intermediates") else 0
        self._level = round(_MIDDLE * (levels - 1)) if levels else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._level is None:
            maps, middle = self.network.forward_features(x), None
        else:
            maps, (middle,) = self.network.forward_intermediates(x, indices=[self._level])
        features = self.network.forward_head(maps, pre_logits=True).flatten(1)
        parts = self.network.forward_head(maps), features, features if middle is None else middle.float().mean((2, 3))
        return torch.cat([part.float() for part in parts], 1)


class _FullPrecision(nn.Module):
    """Keeps the head out of half precision, whose few digits would make confidences tie."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits: torch.Tensor = self.inner(x.float())
        return logits


_TOLERANCE = 1e-4  # of the largest output


@torch.no_grad()
def folded(network: nn.Module, size: tuple[int, int]) -> nn.Module:
    """A folded copy of a network on the CPU that takes RGB pixels; or a plain copy, if folding changes its output.

    It does where a convolution's output has another use besides the norm.
    """
    result = copy.deepcopy(network).eval()
    if not any(isinstance(module, nn.BatchNorm2d) for module in result.modules()):
        return result
    probe = 255 * torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
    expected, pairs = _pairs(result, probe)
    for name, conv in pairs.items():
        norm: Any = result.get_submodule(name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        result.set_submodule(name, getattr(norm, "act", nn.Identity()))
    same = (result(probe) - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    return result if same else copy.deepcopy(network).eval()


def _pairs(network: nn.Module, probe: torch.Tensor) -> tuple[torch.Tensor, dict[str, nn.Conv2d]]:
    """The network's output, and by each norm's name the convolution that feeds it."""
    names, pairs, last = {module: name for name, module in network.named_modules()}, {}, list[Any]([None, None])

    def after_conv(conv: nn.Module, _: object, output: torch.Tensor) -> None:
        last[:] = conv, output

    def before_norm(norm: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if inputs[0] is last[1]:
            pairs[names[norm]] = last[0]

    with ExitStack() as hooks:
        for module in names:
            if type(module) in (nn.Conv2d, Conv2dSame):
                hooks.enter_context(module.register_forward_hook(after_conv))
            elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        return network(probe), pairs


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
