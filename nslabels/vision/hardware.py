"""All that differs between a CPU, a CUDA or ROCm GPU and Apple's MPS: defaults, memory, and moving tensors."""

import ctypes
import math
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_PHOTO = 224 * 224  # pixels
_NO_NATIVE_BF16 = ("gfx900", "gfx906", "gfx10")  # AMD's architectures before CDNA and RDNA 3
_JPEG_ENGINES = ((8, 0), (8, 9))  # A100, A30 and Ada. From Hopper on, every card has one.
_thread = threading.local()


class Hardware:
    """A device's defaults and ways of working. These are a CPU's, and each subclass says where it differs."""

    batch_pixels = 4 * _PHOTO  # small, so that the activations stay in cache
    max_batch = 128
    pixels_at_once = 1 << 21  # of full-size images, for each thread that decodes
    check_flops = 5e10  # what a short job may spend on the plain path, to check the fast ones against
    runs_ahead = False  # whether calls return before the device has done the work
    tunes_each_shape = False  # whether a new batch size costs a search for kernels
    decodes_jpegs = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"

    @property
    def loading_device(self) -> torch.device:
        """Where the threads that load a batch put it."""
        return torch.device("cpu")

    @property
    def memory(self) -> int | None:
        """The bytes that the device has of its own, if any."""
        return None

    @property
    def training_layout(self) -> torch.memory_format:
        return torch.channels_last

    def free_memory(self) -> int | None:
        """Return the free bytes of the `loading_device`, unless that is the host."""
        return None

    def precision(self, *, training: bool) -> str:
        """Return the half precision that the device runs natively, or else fp32."""
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"

    def batch_size(self, size: tuple[int, int]) -> int:
        """Return the default batch for inference on images of this size, a power of two."""
        pixels = self.batch_pixels
        if self.memory:  # a ResNet-50 needs about a quarter of this for each photo
            pixels = min(pixels, self.memory // (32 << 20) * _PHOTO)
        return min(power_of_two_below(pixels / math.prod(size)), self.max_batch)

    def compile_threshold(self, precision: str, *, training: bool) -> float:
        """Return the forward FLOPs of a whole job above which torch.compile wins back the time that it takes."""
        return math.inf

    def jpeg_decoders(self, threads: int) -> int:
        """Return how many of the loading threads may decode JPEGs at once."""
        return threads

    def configure(self) -> None:
        """Set up the process for many passes of one shape."""
        # glibc hands each batch's memory back to the system. Getting it again costs a fifth of a training step on a
        # CPU, and more than reading and hashing the files does for a GPU.
        if platform.libc_ver()[0] == "glibc":
            trim_threshold, top_pad, mmap_threshold = -1, -2, -3
            for setting, size in ((trim_threshold, 1 << 30), (top_pad, 64 << 20), (mmap_threshold, 256 << 20)):
                ctypes.CDLL(None).mallopt(setting, size)

    def seed(self, seed: int) -> None:
        """Seed the one generator that the device draws from. `torch.manual_seed` does all, and is slow."""
        torch.default_generator.manual_seed(seed)

    @contextmanager
    def true_fp32(self) -> Iterator[None]:
        """Keep fp32 operations in fp32 for a while."""
        yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the loading of a batch on any thread. Afterwards the batch is ready for any other."""
        yield

    def wait(self) -> None:
        """Wait for the work that this thread has queued on the device."""

    def staging(self, *shape: int) -> Tensor:
        """Return uninitialised bytes on the host, in the memory that `upload` is fastest from."""
        return torch.empty(shape, dtype=torch.uint8)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device, without waiting for the work that is queued there."""
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host, and return a function that waits for it and gives it."""
        copy = tensor.cpu()
        return lambda: copy


class Mps(Hardware):
    """Apple's GPU. It has no decoder and is not safe to use from threads, so batches are loaded on the host."""

    batch_pixels = 64 * _PHOTO
    max_batch = 2048
    check_flops = 2e11
    runs_ahead = True

    @property
    def name(self) -> str:
        return "Apple GPU"

    @property
    def memory(self) -> int:
        return torch.mps.recommended_max_memory()

    @property
    def training_layout(self) -> torch.memory_format:
        # Before torch 2.14, the backward pass of batch norm is wrong for channels-last input.
        return torch.channels_last if torch.__version__ >= "2.14" else torch.contiguous_format

    def precision(self, *, training: bool) -> str:
        return "fp32" if training else "fp16"

    def seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)

    def wait(self) -> None:
        torch.mps.synchronize()


class Cuda(Hardware):
    """An NVIDIA GPU, or an AMD one under ROCm, which torch also calls cuda."""

    batch_pixels = 256 * _PHOTO
    max_batch = 2048
    pixels_at_once = 1 << 26
    check_flops = 2e12
    runs_ahead = True
    tunes_each_shape = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.decodes_jpegs = torch.version.hip is None

    @property
    def _properties(self) -> Any:
        return torch.cuda.get_device_properties(self.device)

    @property
    def _capability(self) -> tuple[int, int]:
        return self._properties.major, self._properties.minor

    @property
    def name(self) -> str:
        return str(self._properties.name)

    @property
    def loading_device(self) -> torch.device:
        return self.device

    @property
    def memory(self) -> int:
        return int(self._properties.total_memory)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def precision(self, *, training: bool) -> str:
        if torch.version.hip:
            has_bf16 = not self._properties.gcnArchName.startswith(_NO_NATIVE_BF16)
        elif self._capability < (7, 0):  # no tensor cores
            return "fp32"
        else:
            has_bf16 = self._capability >= (8, 0)
        # fp16 is ten times closer to fp32, but gradients need the range of bf16.
        return "bf16" if training and has_bf16 else "fp16"

    def compile_threshold(self, precision: str, *, training: bool) -> float:
        return 3e15  # about 370,000 passes of a ResNet-50, against up to a minute of compiling

    def jpeg_decoders(self, threads: int) -> int:
        # Four threads keep a JPEG engine busy, and each holds full-size images. Without an engine, nvJPEG does
        # the Huffman decoding on the calling thread, so it needs every core to beat the host's own decoder.
        has_engine = self._capability in _JPEG_ENGINES or self._capability >= (9, 0)
        return min(threads, 4) if has_engine else threads

    def configure(self) -> None:
        super().configure()
        torch.backends.cudnn.benchmark = True

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.device.index].manual_seed(seed)

    @contextmanager
    def true_fp32(self) -> Iterator[None]:
        # By default cuDNN convolves fp32 tensors in TF32, which has no more digits than fp16.
        cudnn: Any = torch.backends.cudnn
        before = cudnn.conv.fp32_precision == "tf32"  # reading `allow_tf32` can raise
        cudnn.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.allow_tf32 = before

    @contextmanager
    def loading(self) -> Iterator[None]:
        # Each thread has a stream of its own, so that decoding overlaps the model. Streams are dealt from a pool
        # for each priority, and a CUDA graph is recorded on one of the usual priority.
        streams = vars(_thread)
        if str(self.device) not in streams:
            streams[str(self.device)] = torch.cuda.Stream(self.device, priority=-1)
        with torch.cuda.stream(streams[str(self.device)]):
            yield
            self.wait()

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def staging(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = tensor.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event()

        def finished() -> Tensor:
            done.synchronize()
            return copy

        return finished


_KINDS: dict[str, type[Hardware]] = {"cuda": Cuda, "mps": Mps}


def hardware(device: torch.device) -> Hardware:
    return _KINDS.get(device.type, Hardware)(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the device has run out of memory. MPS raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def power_of_two_below(limit: float) -> int:
    """Return the largest power of two up to `limit`, and at least 1."""
    return 1 << max(0, int(limit).bit_length() - 1)
