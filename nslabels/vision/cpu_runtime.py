"""OpenVINO, which runs networks on a CPU: converting one, the cache of conversions, and running batches."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

import nslabels
from nslabels import fs
from nslabels.vision.libraries import quiet_libraries

type Shape = tuple[int, int, int, int]  # images, channels, height, width

CACHE_BYTES = 2 << 30
_PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_GRAPH_FILE = "model.xml"  # OpenVINO puts the weights beside it
INT8_GROUP = 64  # activations that share a scale: 128 is hardly faster, and a quarter less exact


@cache
def openvino() -> Any:
    """Import OpenVINO with its telemetry off. It would report the import itself, and has a stub for this case."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module("openvino")


@cache
def _core() -> Any:
    """Return the one Core, which lasts as long as the process.

    Each Core swaps in a stack for signal handlers, and puts the earlier one back when it is freed. Two that are freed
    out of order leave a stack that no longer exists, and the next signal, such as Ctrl-C, is then a segfault.
    """
    return openvino().Core()


def convert(network: nn.Module, shape: Shape, *, keep: bool) -> Any:
    """Return OpenVINO's graph of a network for batches of one shape. With `keep`, it goes through the user's cache."""
    if not keep:
        return _trace(network, shape)
    folder = fs.cache_folder() / "openvino" / _digest(network, shape)
    with suppress(OSError, RuntimeError):  # it is not there, or is damaged
        os.utime(folder)  # which marks it as recently used
        return _core().read_model(folder / _GRAPH_FILE)
    graph = _trace(network, shape)
    with suppress(OSError, RuntimeError):  # a full or read-only cache costs the next job only another conversion
        _save(graph, folder)
    return graph


def _trace(network: nn.Module, shape: Shape) -> Any:
    # `openvino.convert_model` does the same, but reports each call if the caller has imported OpenVINO before us.
    frontend = openvino().frontend.FrontEndManager().load_by_framework("pytorch")
    decoder_class = import_module("openvino.frontend.pytorch.fx_decoder").TorchFXPythonDecoder
    with torch.no_grad(), quiet_libraries():
        program = torch.export.export(network, (torch.zeros(shape),))
        decoder = decoder_class.from_exported_program(program, dynamic_shapes=False)
        try:
            graph = frontend.convert(frontend.load(decoder))
        except openvino().frontend.OpConversionFailure as error:  # whose first line only names a C++ file
            raise RuntimeError(" ".join(re.findall("(?m)^-- (.*)", str(error))) or str(error)) from error
    graph.reshape(list(shape))
    return graph


def _digest(network: nn.Module, shape: Shape) -> str:
    """Return a hash of the weights, and of what else a trace depends on: the modules, their settings and their code."""
    versions = [nslabels.__version__, *map(metadata.version, ["openvino", "timm", "torch"])]
    digest = xxhash.xxh3_128(repr([versions, shape]).encode())
    simple = bool, int, float, str, tuple
    for name, module in network.named_modules():
        settings = {key: value for key, value in vars(module).items() if isinstance(value, simple)}
        digest.update(repr([name, type(module), settings]).encode())
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        digest.update(name.encode())
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _save(graph: Any, folder: Path) -> None:
    """Put a graph in the cache whole or not at all, and remove the least recently used that no longer fit."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as partial:
        openvino().save_model(graph, Path(partial, _GRAPH_FILE), compress_to_fp16=False)
        shutil.rmtree(folder, ignore_errors=True)
        os.rename(partial, folder)
    total = 0
    for entry in sorted(folder.parent.iterdir(), key=os.path.getmtime, reverse=True):
        total += sum(map(os.path.getsize, entry.iterdir()))
        if total > CACHE_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def has_int8() -> bool:
    """Return whether this CPU has VNNI. Without it, OpenVINO is slower in int8 than in fp32."""
    return any(map(torch.cpu.get_capabilities().get, ["avx_vnni", "avx512_vnni"]))


def why_not_int8(network: nn.Module) -> str | None:
    """Return why `quantized` would not make this network faster on this CPU, if that is so."""
    if not has_int8():
        return "it needs a CPU with VNNI"
    linear = sum(module.weight.numel() for module in network.modules() if isinstance(module, nn.Linear))
    if linear < sum(map(torch.numel, network.parameters())) / 2:
        return "it is for networks that are mostly linear layers, such as transformers"
    return None


def quantized(graph: Any) -> Any:
    """Return a copy of a graph whose linear layers have int8 weights, with a scale for each output.

    OpenVINO then quantises their inputs as it runs. Nothing is calibrated, so every job gets the same network.
    """
    graph = graph.clone()
    ops = openvino().opset13
    for layer in linear_layers(graph):
        weight = layer.input_value(1).get_node().data
        scale = np.abs(weight).max(-1, keepdims=True).clip(1e-12) / 127
        integers = ops.constant(np.rint(weight / scale).astype(np.int8))
        layer.input(1).replace_source_output(ops.multiply(ops.convert(integers, "f32"), scale).output(0))
    return graph


def linear_layers(graph: Any) -> list[Any]:
    """Return a graph's matrix products with constant weights, which have a row for each output."""
    products = [node for node in graph.get_ops() if node.get_type_name() == "MatMul"]
    with_weights = [node for node in products if node.input_value(1).get_node().get_type_name() == "Constant"]
    return [node for node in with_weights if node.get_attributes()["transpose_b"]]


class Runner:
    """A graph that is compiled for this CPU. It divides `threads` between `streams` batches at a time."""

    def __init__(self, graph: Any, precision: str, threads: int, streams: int) -> None:
        # It reads batches as the loader leaves them, in bytes and channels last.
        steps = openvino().preprocess.PrePostProcessor(graph.clone())
        steps.input().tensor().set_element_type(openvino().Type.u8).set_layout(openvino().Layout("NHWC"))
        steps.input().model().set_layout(openvino().Layout("NCHW"))
        settings = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": INT8_GROUP,
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "ENABLE_HYPER_THREADING": True,  # the count of threads is the limit, as it is for torch
            "ENABLE_CPU_PINNING": False,  # or several processes would take the same cores
        }
        self._compiled = _core().compile_model(steps.build(), "CPU", settings)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the outputs for a whole batch of (n, 3, h, w) pixels, which are rounded to bytes if they are not."""
        if pixels.is_floating_point():
            pixels = pixels.round().clamp_(0, 255).byte()
        request = self._compiled.create_infer_request()
        # An asynchronous request goes to whichever stream is free. A plain one may wait for a busy stream.
        request.start_async(pixels.permute(0, 2, 3, 1).contiguous().numpy(), share_inputs=True)
        request.wait()
        return torch.tensor(request.get_output_tensor().data)
