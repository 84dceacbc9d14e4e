"""What `infer` costs the host for each JPEG when the GPU's calls are free. It needs no GPU.

That is reading and hashing the file, planning its decoding, and storing its label. Much of it holds Python's lock, so
it bounds the rate of one process whatever the GPU.
"""

import time
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torchcodec.decoders import _image_decoders

import nslabels
from benchmarks.common import empty_folder
from benchmarks.speed import inputs, timing
from nslabels.io.decode import examine
from nslabels.options.shared import TOP_K
from nslabels.vision import hardware, libraries, loader
from nslabels.vision.encoder import Encoder
from nslabels.vision.loader import LOADING_PATHS, MIN_GPU_SIDE

_BATCH = 256
_SIDE = 16  # of the model's input, since here it is the host that clears each batch's memory


def host(photos: list[Path], scale: float) -> None:
    facts = {photo: examine(photo.read_bytes()) for photo in photos[:1000]}
    on_gpu = [photo for photo, each in facts.items() if each.plain and min(each.width, each.height) >= MIN_GPU_SIDE]
    count = max(4, round(80 * scale)) * _BATCH
    with empty_folder():
        inputs.write_photos(on_gpu, count, "JPEG")
        nslabels.add("pool")
        network = timm.create_model("nsnet16", num_classes=1000)
        saved: dict[str, Any] = {"data_config": {"input_size": (3, _SIDE, _SIDE)}, "safe_serialization": True}
        timm.models.save_for_hf(network, "teacher", {"label_names": inputs.class_names(1000)}, **saved)
        best = min(timing.function("host.microseconds").result for _ in range(3))
    kilobytes = sum(photo.stat().st_size for photo in on_gpu) / len(on_gpu) / 1000
    print(f"\nhost: {best:.1f} microseconds of CPU for each of {count:,} JPEGs of {kilobytes:.0f} KB, best of 3")


def microseconds() -> float:
    """Return the CPU time of all threads for each image, from the start of labelling to its last commit."""
    _make_the_gpu_free()
    clocks = []

    def progress(event: Any) -> None:
        if getattr(event, "task", None) == "Labelling":
            clocks.append(time.process_time())

    result = nslabels.infer(teacher="teacher", device="cpu", compile=False, batch_size=_BATCH, progress=progress)
    assert not result.notes and not result.failed, result.notes
    return 1e6 * (clocks[-1] - clocks[0]) / result.images


class _FreeGpu(hardware.Hardware):
    """Takes a CUDA device's route through the loader and the encoder."""

    pixels_at_once = hardware.Cuda.pixels_at_once
    runs_ahead = True
    decodes_jpegs = True


class _FreeKernel:
    def __getitem__(self, grid: object) -> Any:
        return lambda *_: None


def _make_the_gpu_free() -> None:
    """Replace each call that a GPU would carry out by one that returns at once. The code around them stays."""
    decoded = {}  # by the file's length
    for path in sorted(Path("pool").iterdir())[:1000]:
        width, height = Image.open(path).size
        decoded[path.stat().st_size] = torch.zeros(1, dtype=torch.uint8).expand(3, height, width)
    _image_decoders._decode_jpegs_cuda = lambda files, *_: [decoded[file.numel()] for file in files]
    libraries.torchcodec().module.decode_jpeg = lambda files, device: _image_decoders.decode_jpeg(files, device="cuda")
    libraries.resize_kernel().module._crop = _FreeKernel()

    # A row is: finite, margin, entropy, the top probabilities and their classes.
    top = torch.rand(_BATCH, TOP_K).softmax(1).sort(descending=True).values
    results = torch.column_stack([torch.ones(_BATCH, 3), top, torch.rand(_BATCH, 1000).topk(TOP_K).indices])
    encoder: Any = Encoder
    encoder._results = lambda self, paths, pixels: results[: len(pixels)]
    encoder.prepare = lambda self, *_: setattr(self.paths, "in_use", LOADING_PATHS)
    loader._MAX_GPU_REDUCTION *= 224 // _SIDE
    hardware._KINDS["cpu"] = _FreeGpu
    hardware.hardware(torch.device("cpu")).configure()  # as `prepare` would
