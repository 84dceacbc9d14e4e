"""OpenVINO, which runs networks on a CPU: converting one, the cache of conversions, and running batches."""

import os
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

import nslabels
from nslabels import fs

CACHE_BYTES = 2 << 30
_PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_GRAPH_FILE = "model.xml"  # OpenVINO puts the weights beside it


@cache
def openvino() -> Any:
    """Import OpenVINO with its telemetry off. It would report the import itself, and has a stub for this case."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module("openvino")


def convert(network: nn.Module, size: tuple[int, int], *, keep: bool) -> Any:
    """Return OpenVINO's graph of a network that takes RGB pixels. With `keep`, it goes through the user's cache."""
    if not keep:
        return _trace(network, size)
    folder = fs.cache_folder() / "openvino" / _digest(network, size)
    try:
        os.utime(folder)  # which marks it as recently used
        return openvino().Core().read_model(folder / _GRAPH_FILE)
    except (OSError, RuntimeError):  # it is not there, or is damaged
        graph = _trace(network, size)
    with suppress(OSError, RuntimeError):  # a full or read-only cache costs the next job only another conversion
        _save(graph, folder)
    return graph


def _trace(network: nn.Module, size: tuple[int, int]) -> Any:
    # `openvino.convert_model` does the same, but reports each call if the caller has imported OpenVINO before us.
    frontend = openvino().frontend.FrontEndManager().load_by_framework("pytorch")
    decoder_class = import_module("openvino.frontend.pytorch.ts_decoder").TorchScriptPythonDecoder
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the job checks the result on its own images
        example = torch.zeros(1, 3, *size)
        decoder = decoder_class(network, example_input=example, trace_kwargs={"check_trace": False})
    graph = frontend.convert(frontend.load(decoder))
    graph.get_parameters()[0].set_element_type(openvino().Type.f32)
    graph.reshape([-1, 3, *size])
    return graph


def _digest(network: nn.Module, size: tuple[int, int]) -> str:
    """Return a hash of the weights, and of what else a trace depends on: the modules, their settings and their code."""
    versions = [nslabels.__version__, *map(metadata.version, ["openvino", "timm", "torch"])]
    digest = xxhash.xxh3_128(repr([versions, size]).encode())
    simple = bool | int | float | str | tuple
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


class Runner:
    """A graph that is compiled for one batch size. It divides `threads` between `streams` batches at a time."""

    def __init__(self, graph: Any, batch_size: int, precision: str, threads: int, streams: int) -> None:
        graph = graph.clone()
        graph.reshape([batch_size, *list(graph.input().partial_shape)[1:]])
        # It reads batches as the loader leaves them, in bytes and channels last.
        steps = openvino().preprocess.PrePostProcessor(graph)
        steps.input().tensor().set_element_type(openvino().Type.u8).set_layout(openvino().Layout("NHWC"))
        steps.input().model().set_layout(openvino().Layout("NCHW"))
        settings = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "ENABLE_HYPER_THREADING": True,  # the count of threads is the limit, as it is for torch
            "ENABLE_CPU_PINNING": False,  # or several processes would take the same cores
        }
        self._compiled = openvino().Core().compile_model(steps.build(), "CPU", settings)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the outputs for a whole batch of (n, 3, h, w) pixels, which are rounded to bytes if they are not."""
        if pixels.is_floating_point():
            pixels = pixels.round().clamp_(0, 255).byte()
        request = self._compiled.create_infer_request()
        # An asynchronous request goes to whichever stream is free. A plain one may wait for a busy stream.
        request.start_async(pixels.permute(0, 2, 3, 1).contiguous().numpy(), share_inputs=True)
        request.wait()
        return torch.tensor(request.get_output_tensor().data)
