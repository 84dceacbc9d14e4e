"""Training convolutions on a CPU: other routes for the kinds of layer at which oneDNN is slow or wrong."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nslabels.vision import winograd

_MIN_CHANNELS = 256
_MAX_PLACES = {torch.float32: 196, torch.bfloat16: 49}  # in the output map
_MIN_FOR_WINOGRAD = 1024  # places in the batch, to repay transforming the weights at every step


def unstride_narrow_layers(network: nn.Module) -> None:
    """Have strided 1x1 layers on few channels, as in RepVGG's stem, skip pixels first. That changes no result.

    For their weight's gradient, oneDNN writes past a buffer, and then crashes, hangs or is silently wrong.
    """
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d) or layer.stride == (1, 1):
            continue
        if (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)) and layer.in_channels // layer.groups < 32:
            layer.register_forward_pre_hook(partial(_skip_pixels, layer.stride))
            layer.stride = 1, 1


def _skip_pixels(stride: Any, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = stride, padding, groups = geometry
        return functional.conv2d(x, weight, bias, stride, padding, 1, groups)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, weight), (stride, padding, groups) = context.saved_tensors, context.geometry
        rest = [len(weight)], stride, padding, [1, 1], False, [0, 0], groups
        native, wanted = torch.ops.aten.convolution_backward, context.needs_input_grad[:3]
        if groups > 1:  # a depthwise layer that is strided or wide takes up to 40 times as long in bf16
            return *native(gradient.float(), x.float(), weight.float(), *rest, wanted), None
        of_x, _, of_bias = native(gradient, x, weight, *rest, [wanted[0], False, wanted[2]])
        return of_x, _as_product(gradient, x, weight, stride, padding), of_bias, None


def _as_product(gradient: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
    """The weight's gradient. On a small map with many weights, this is up to three times as fast."""
    outputs, inputs, rows, columns = weight.shape
    padded = x.permute(0, 2, 3, 1)
    if any(padding):
        padded = functional.pad(padded, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = padded.unfold(1, rows, stride[0]).unfold(2, columns, stride[1]).permute(0, 1, 2, 4, 5, 3)
    product = gradient.permute(0, 2, 3, 1).reshape(-1, outputs).T @ patches.reshape(-1, rows * columns * inputs)
    return product.view(outputs, rows, columns, inputs).permute(0, 3, 1, 2)


class FasterConvolutions(TorchFunctionMode):
    """Around an eager forward pass in `dtype`. It also reaches the layers that call `conv2d` themselves."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7:
            x, weight, bias, stride, padding, dilation, groups = args
            if self._by_winograd(x, weight) and winograd.suits_layer(weight, stride, padding, dilation, groups):
                return winograd.convolve(x, winograd.transformed(weight), bias)
            if self._gains(*args):
                cast = (each if each is None else each.to(self._dtype) for each in (x, weight, bias))
                return _Convolution.apply(*cast, (stride, padding, groups))
        return function(*args, **(kwargs or {}))

    def _by_winograd(self, x: Tensor, weight: Tensor) -> bool:
        enough = x.numel() // x.shape[1] >= _MIN_FOR_WINOGRAD
        return self._dtype == torch.float32 and enough and winograd.suits_map(x, weight)

    def _gains(self, x: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
        if not (isinstance(stride, tuple) and isinstance(padding, tuple) and dilation == (1, 1)):
            return False
        outputs, inputs, *kernel = weight.shape
        if groups > 1:
            return self._dtype == torch.bfloat16 and inputs == 1 and (max(stride) > 1 or max(kernel) > 3)
        small = math.prod(x.shape[2:]) <= _MAX_PLACES.get(self._dtype, 0) * math.prod(stride)
        return small and weight.requires_grad and min(inputs * 2, outputs) >= _MIN_CHANNELS
