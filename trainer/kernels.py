"""A faster backward pass for convolutions on a CPU.

Where a map is small and the weights are many, as in a ResNet's last stages, oneDNN takes up to three times as long
over the weight gradient as one matrix product does.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_LEAST_CHANNELS = 256
_MOST_PLACES = 196  # in the output map


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = stride, padding
        return functional.conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, weight), (stride, padding) = context.saved_tensors, context.geometry
        outputs, inputs, rows, columns = weight.shape
        padded = x.permute(0, 2, 3, 1)
        if any(padding):
            padded = functional.pad(padded, (0, 0, padding[1], padding[1], padding[0], padding[0]))
        patches = padded.unfold(1, rows, stride[0]).unfold(2, columns, stride[1]).permute(0, 1, 2, 4, 5, 3)
        product = gradient.permute(0, 2, 3, 1).reshape(-1, outputs).T @ patches.reshape(-1, rows * columns * inputs)
        of_x = torch.ops.aten.convolution_backward(
            gradient, x, weight, None, stride, padding, [1, 1], False, [0, 0], 1, [True, False, False]
        )[0]
        return of_x, product.view(outputs, rows, columns, inputs).permute(0, 3, 1, 2), None, None


def speed_up(network: nn.Module) -> None:
    """For eager fp32 training. A copy of the network would share these layers' state, so copy it first."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.bias is None and isinstance(layer.padding, tuple):
            plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            if plain and min(layer.in_channels * 2, layer.out_channels) >= _LEAST_CHANNELS:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Conv2d, x: Tensor) -> Tensor:
    if x[0, 0].numel() > _MOST_PLACES * layer.stride[0] * layer.stride[1]:
        return nn.Conv2d.forward(layer, x)
    result: Tensor = _Convolution.apply(x, layer.weight, layer.stride, layer.padding)
    return result
