"""The peers on a CPU: the short scripts that one would write with timm's loader, and torch or OpenVINO.

They store nothing, and import nothing of nslabels. With `features` they see the whole image at 224 px, as `embed` does.
"""

import multiprocessing
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import timm
import torch

from benchmarks.speed.timing import Ticks, tick

_OPENVINO_BATCH = 8


def with_torch(model: str, features: bool) -> Ticks:
    """Run timm's defaults: fp32, in batches of 32."""
    network, batches = _load(model, features, 32)
    ticks = Ticks()
    done = 0
    with torch.no_grad():
        for images, _ in batches:
            done += len(_answers(network(images), features))
            tick(ticks, done)
    return ticks


def with_openvino(model: str, features: bool, precision: str) -> Ticks:
    """Run as OpenVINO's guide advises for throughput: a fixed shape, and several requests at a time."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    openvino = import_module("openvino")
    network, batches = _load(model, features, _OPENVINO_BATCH)
    shape = [_OPENVINO_BATCH, 3, 224, 224]
    graph = openvino.convert_model(torch.export.export(network, (torch.zeros(shape),)), input=shape)
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
    queue = openvino.AsyncInferQueue(openvino.compile_model(graph, "CPU", settings))
    ticks = Ticks()

    def finished(request: Any, count: int) -> None:
        _answers(torch.from_numpy(request.get_output_tensor().data), features)
        tick(ticks, count + (ticks[-1][1] if ticks else 0))

    queue.set_callback(finished)
    for images, _ in batches:
        whole = torch.cat([images, images.new_zeros(_OPENVINO_BATCH - len(images), *shape[1:])])
        queue.start_async(whole.numpy(), len(images), share_inputs=False)
    queue.wait_all()
    return ticks


def _load(model: str, features: bool, batch: int) -> tuple[Any, Iterator[Any]]:
    options: dict[str, Any] = {"num_classes": 0, "img_size": 224} if features else {}
    network = timm.create_model(model, pretrained=True, **options).eval()
    config = timm.data.resolve_model_data_config(network)
    if features:
        config |= {"input_size": (3, 224, 224), "crop_pct": 1.0, "crop_mode": "squash"}
    multiprocessing.set_start_method("fork")  # or each worker would import torch again
    dataset = timm.data.create_dataset("", "pool")
    workers = torch.get_num_threads()
    loader = timm.data.create_loader(dataset, batch_size=batch, num_workers=workers, use_prefetcher=False, **config)
    return network, iter(loader)


def _answers(outputs: torch.Tensor, features: bool) -> torch.Tensor:
    return outputs if features else outputs.softmax(1).topk(10).values
