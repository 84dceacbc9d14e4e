"""Folding batch norm into the convolutions before it, which saves a tenth to a fifth of an eager forward pass."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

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
