"""Quantising a classifier's ONNX graph to 8 bits, in versions that give up more and more speed for accuracy."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from nslabels.progress import Reporter
from nslabels.vision.libraries import quiet_libraries
from nslabels.vision.onnx_graph import OUTPUT, PIXELS, latency_ms, open_session, runtime

# The share of the layers, from the input on, that still compute in floating point. Early layers lose the most.
_FLOAT_SHARES = (0.0, 0.3, 0.6)
_MIN_SPEEDUP = 1.15  # for which computing in 8 bits is worth its errors
_REDUCED_RANGE = 64  # the largest weight that onnxruntime gives with `reduce_range`
_MIN_PACKED = 4096  # weights in a layer: smaller ones save little, and are often the most sensitive

type Weights = NDArray[np.float32]


@dataclass(frozen=True)
class Quantised:
    network: onnx.ModelProto
    int8_share: float  # of the layers, that compute in 8 bits; the others only store their weights so


def versions(network: onnx.ModelProto, pixels: NDArray[np.uint8], reporter: Reporter) -> Iterator[Quantised]:
    """Yield quantised copies of a network, the fastest first. They are calibrated on these (n, 3, h, w) crops."""
    layers = _layers(network)
    # The channels of a depthwise convolution differ too much to share a scale, above all near the input.
    depthwise = any(attribute.name == "group" and attribute.i > 1 for layer in layers for attribute in layer.attribute)
    expected = _mean_log_probabilities(network, pixels)
    example = pixels[:1].astype(np.float32)
    fp32_ms = latency_ms(open_session(network), example)

    def finished(model: onnx.ModelProto, int8_share: float) -> Quantised:
        _pack_weights(model)
        # Rounding shifts each class's logit by a steady amount, which is easy to take back.
        shift = expected - _mean_log_probabilities(model, pixels)
        _add_to_logits(model, shift - shift.mean())
        return Quantised(model, int8_share)

    shares = _FLOAT_SHARES[1:] if depthwise else _FLOAT_SHARES
    for first in sorted({int(share * len(layers)) for share in shares if layers}):
        reporter.advance("Calibrating int8", 0, None)
        model = _with_int8_layers(network, layers[first], pixels)
        int8_share = 1 - first / len(layers)
        if (speedup := fp32_ms / latency_ms(open_session(model), example)) < _MIN_SPEEDUP:
            reporter.note(
                f"Int8 in {int8_share:.0%} of the layers has {speedup:.2f}x the speed of fp32 on this CPU, which is "
                "not worth its errors."
            )
            break
        yield finished(model, int8_share)
    yield finished(_copy(network), 0.0)


def _layers(model: onnx.ModelProto, operators: tuple[str, ...] = ("Conv", "MatMul")) -> list[onnx.NodeProto]:
    """Return the nodes that multiply by float weights, from the input on. The classifier itself is a Gemm."""
    floats = (each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
    weights = {each.name for each in floats if len(each.dims) > 1}
    return [node for node in model.graph.node if node.op_type in operators and node.input[1] in weights]


def _with_int8_layers(network: onnx.ModelProto, first: onnx.NodeProto, pixels: NDArray[np.uint8]) -> onnx.ModelProto:
    """Return a copy that computes in 8 bits from the layer `first` on.

    Every scale is fixed now, so that an image's answer does not depend on the others in its batch.
    """
    runtime()
    quantization = import_module("onnxruntime.quantization")
    sizes = {each.name: np.prod(each.dims) for each in network.graph.initializer}
    layers = _layers(network)
    weights = {kind: sum(sizes[n.input[1]] for n in layers if n.op_type == kind) for kind in ("Conv", "MatMul")}
    # Convolutions are fast only if what lies between them is in 8 bits too. A transformer's residual stream has
    # outliers that 8 bits can't hold, so only the inputs of its linear layers are rounded.
    between = ("Add", "Relu", "Clip", "MaxPool") if weights["Conv"] > weights["MatMul"] else ()
    names = {layer.name for layer in layers if between or layer.op_type == "MatMul"}
    nodes = list(network.graph.node)
    chosen = [node for node in nodes[nodes.index(first) :] if node.name in names or node.op_type in between]

    feeds = ({PIXELS: crop[None].astype(np.float32)} for crop in pixels)
    with tempfile.TemporaryDirectory(prefix="nslabels-") as folder, quiet_libraries():
        onnx.save(
            _with_rounded_weights(network, [node for node in chosen if node in layers]), Path(folder, "float.onnx")
        )
        quantization.quantize_static(
            Path(folder, "float.onnx"),
            Path(folder, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=sorted({node.op_type for node in chosen}),
            nodes_to_quantize=[node.name for node in chosen],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Full 8-bit weights overflow on x86 without VNNI, where the file would not be the one that was checked.
            reduce_range=True,
            # Each range is the mean of the images' own, so that one odd image does not stretch it.
            extra_options={"CalibMovingAverage": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
        model = onnx.load(Path(folder, "int8.onnx"))
    # The quantiser lists every operator set that it knows, and older runtimes refuse those that they don't.
    used = {node.domain for node in model.graph.node}
    kept = [each for each in model.opset_import if each.domain in used]
    model.ClearField("opset_import")
    model.opset_import.extend(kept)
    model.ir_version = network.ir_version
    return model


def _with_rounded_weights(network: onnx.ModelProto, layers: list[onnx.NodeProto]) -> onnx.ModelProto:
    """Return a copy in which these layers' weights are on the quantiser's grid already, so that it rounds nothing."""
    model = _copy(network)
    operators = {layer.input[1]: layer.op_type for layer in layers}
    for tensor in model.graph.initializer:
        if tensor.name in operators:
            steps, scale = _quantised(numpy_helper.to_array(tensor), operators[tensor.name], _REDUCED_RANGE)
            tensor.CopyFrom(numpy_helper.from_array(steps * scale, tensor.name))
    return model


def _quantised(weights: Weights, operator: str, largest: int) -> tuple[Weights, Weights]:
    """Return whole numbers from `-largest` to `largest`, and each output channel's scale to multiply them by.

    Neighbouring pixels are alike, so what harms a convolution is the sum of the rounding errors in each kernel. So the
    weights that are closest to a tie are rounded the other way, until that sum is within half a step. A layer with no
    kernel gets the same over all of its inputs.
    """
    if operator == "MatMul":  # whose outputs are its last axis
        steps, scale = _quantised(weights.T, "Gemm", largest)
        return steps.T, scale.T
    scale = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True).clip(1e-30) / largest
    kernel = weights[0, 0].size
    exact = (weights / scale).reshape(-1, kernel if kernel > 1 else weights.shape[1])
    errors = exact - exact.round()
    excess = errors.sum(1, keepdims=True).round()
    direction = np.sign(excess)
    ranks = np.argsort(-errors * direction, axis=1).argsort(axis=1)
    steps = exact.round() + direction * (ranks < np.abs(excess))
    return steps.reshape(weights.shape), scale


def _pack_weights(model: onnx.ModelProto) -> None:
    """Store the float layers' weights in 8 bits. A runtime turns them back once, when it loads the file."""
    graph = model.graph
    layers = {layer.input[1]: layer for layer in _layers(model, ("Conv", "MatMul", "Gemm"))}
    unpacking = []
    for tensor in [each for each in graph.initializer if each.name in layers and np.prod(each.dims) >= _MIN_PACKED]:
        name = tensor.name
        steps, scale = _quantised(numpy_helper.to_array(tensor), layers[name].op_type, 127)
        tensor.CopyFrom(numpy_helper.from_array(steps.astype(np.int8), f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}_step"))
        unpacking += [
            helper.make_node("Cast", [f"{name}_int8"], [f"{name}_steps"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}_steps", f"{name}_step"], [name]),
        ]
    for node in reversed(unpacking):
        graph.node.insert(0, node)


def _mean_log_probabilities(model: onnx.ModelProto, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    session = open_session(model)
    probs = np.concatenate([session.run(None, {PIXELS: crop[None].astype(np.float32)})[0] for crop in pixels])
    return np.asarray(np.log(probs.clip(np.finfo(np.float32).tiny)).mean(0), np.float32)


def _add_to_logits(model: onnx.ModelProto, shift: NDArray[np.float32]) -> None:
    graph = model.graph
    place, softmax = next((place, node) for place, node in enumerate(graph.node) if OUTPUT in node.output)
    graph.initializer.append(numpy_helper.from_array(shift, "logit_shift"))
    logits = softmax.input[0]
    softmax.input[0] = "shifted_logits"
    graph.node.insert(place, helper.make_node("Add", [logits, "logit_shift"], ["shifted_logits"]))


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(model.SerializeToString())
