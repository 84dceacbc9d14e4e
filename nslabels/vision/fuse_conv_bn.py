"""Folding batch norm into the convolution before it, for inference."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

_TOLERANCE = 1e-4  # of the largest output


@torch.no_grad()
def folded(network: nn.Module, size: tuple[int, int]) -> nn.Module:
    """Return a folded copy of a network on the CPU that takes RGB pixels.

    Where a convolution's output has another use besides the norm, folding would change the result. A trial image
    shows that, and the copy is then a plain one.
    """
    result = copy.deepcopy(network).eval()
    probe = 255 * torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))
    expected, pairs = _conv_norm_pairs(result, probe)
    for name, conv in pairs.items():
        norm: Any = result.get_submodule(name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        result.set_submodule(name, getattr(norm, "act", nn.Identity()))
    same = (result(probe) - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    return result if same else copy.deepcopy(network).eval()


def _conv_norm_pairs(network: nn.Module, probe: Tensor) -> tuple[Tensor, dict[str, nn.Conv2d]]:
    """Return the network's output, and by each norm's name the convolution that feeds it."""
    names = {module: name for name, module in network.named_modules()}
    pairs: dict[str, nn.Conv2d] = {}
    last_conv: Any = None
    last_output: Tensor | None = None

    def after_conv(conv: nn.Module, _: object, output: Tensor) -> None:
        nonlocal last_conv, last_output
        last_conv = conv
        last_output = output

    def before_norm(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0] is last_output:
            pairs[names[norm]] = last_conv

    with ExitStack() as hooks:
        for module in names:
            if type(module) in (nn.Conv2d, Conv2dSame):
                hooks.enter_context(module.register_forward_hook(after_conv))
            elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        return network(probe), pairs
