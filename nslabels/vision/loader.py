"""The one image path, for infer, train and eval on any device: bytes, decode, crop and resize, batch."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torchcodec.decoders import decode_jpeg

from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.store.failures import Failure
from nslabels.store.reader import File, Reader
from nslabels.store.tables import Ids
from nslabels.threads import Item, Result, cores, grouped, map_ahead
from nslabels.vision.device import to_device
from nslabels.vision.preprocessing import Preprocessing

_MAX_THREADS = 16
_GPU_DECODERS = 4  # more gain nothing, and each holds full-size images
_MAX_GPU_REDUCTION = 24
_PIXELS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}  # of full-size images, for each thread


@dataclass(frozen=True)
class Batch:
    ids: Ids
    pixels: torch.Tensor  # uint8 (n, 3, h, w), channels last, on the device
    usable: NDArray[np.bool_]  # the others are black, and are in `failures`
    failures: list[Failure]

    @classmethod
    def of(cls, pixels: torch.Tensor) -> "Batch":
        return cls(np.arange(len(pixels)), pixels, np.ones(len(pixels), bool), [])

    @property
    def usable_pixels(self) -> torch.Tensor:
        return self.claim()[torch.from_numpy(self.usable)]

    def claim(self) -> torch.Tensor:
        """The pixels, for use on this thread: CUDA must be told, or it may reuse their memory too early."""
        if self.pixels.is_cuda:
            self.pixels.record_stream(torch.cuda.current_stream(self.pixels.device))
        return self.pixels


class Loader:
    """Turns ids into batches. `load` is safe to call from several threads."""

    def __init__(self, files: Reader, preprocessing: Preprocessing, device: torch.device) -> None:
        self._files, self.preprocessing = files, preprocessing
        # MPS has no decoder, and is not safe to use from threads: its consumer moves the batch.
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self._local, self._crops = threading.local(), files.crops(preprocessing.geometry)
        self._kernel = _ragged_kernel(preprocessing, device) if device.type == "cuda" else None
        self._decoders = threading.Semaphore(_GPU_DECODERS if device.type == "cuda" else _MAX_THREADS)

    def load(self, ids: Ids) -> Batch:
        with self._stream():
            out = torch.zeros(len(ids), *self.preprocessing.size, 3, dtype=torch.uint8, device=self.device)
            missing = self._fill_from_crops(ids, out)
            out = out.permute(0, 3, 1, 2)
            files = self._files.read(ids[missing]) if len(missing) else []
            failures = self._decode(dict(zip(missing.tolist(), files, strict=True)), out)
            if out.is_cuda:
                torch.cuda.current_stream(self.device).synchronize()
        usable = np.ones(len(ids), bool)
        usable[list(failures)] = False
        return Batch(ids, out, usable, [failures[row] for row in sorted(failures)])

    def _fill_from_crops(self, ids: Ids, out: torch.Tensor) -> Ids:
        """Returns the rows of (n, h, w, 3) that are still to be decoded."""
        kept = self._crops.positions(ids) >= 0 if self._crops else np.zeros(len(ids), bool)
        if self._crops and kept.any():
            # Staging memory that is pinned makes the copy to a GPU several times faster.
            staged = torch.empty(int(kept.sum()), out[0].numel(), dtype=torch.uint8, pin_memory=out.is_cuda)
            for row, value in zip(staged.numpy(), self._crops.take(ids[kept], ["rgb"])["rgb"], strict=True):
                row[:] = np.frombuffer(value.as_buffer(), np.uint8)
            out.flatten(1)[to_device(np.flatnonzero(kept), self.device)] = staged.to(self.device, non_blocking=True)
        return np.flatnonzero(~kept)

    def _decode(self, files: dict[int, File | Failure], out: torch.Tensor) -> dict[int, Failure]:
        """Fill these rows of `out`, and return those that failed."""
        failures = {row: file for row, file in files.items() if isinstance(file, Failure)}
        readable = {row: file for row, file in files.items() if isinstance(file, File)}
        direct = {row: file for row, file in readable.items() if self._is_direct(file)}
        others = {row: file for row, file in readable.items() if row not in direct}
        for group in _groups(direct, _PIXELS_AT_ONCE[self.device.type]):
            with self._decoders:
                others |= self._decode_jpegs(group, out)
        for group in _groups(others, _PIXELS_AT_ONCE["cpu"]):
            failures |= self._decode_others(group, out)
        return failures

    def _stream(self) -> AbstractContextManager[object]:
        """Each thread has a CUDA stream of its own, so that decoding overlaps the model."""
        if self.device.type != "cuda":
            return nullcontext()
        if not hasattr(self._local, "stream"):
            # Streams are dealt from a pool for each priority, and a CUDA graph is recorded on one of the usual ones.
            self._local.stream = torch.cuda.Stream(self.device, priority=-1)
        return torch.cuda.stream(self._local.stream)

    def _is_direct(self, file: File) -> bool:
        """Whether to decode it at full size where the batch is. CUDA's resize fails on a great reduction."""
        few = self._reduction(file) <= _MAX_GPU_REDUCTION if self.device.type == "cuda" else self._shrink(file) == 1
        return file.plain and few

    def _reduction(self, file: File) -> float:
        rows, columns = self.preprocessing.resized(file.height, file.width)
        return max(file.height / rows, file.width / columns)

    def _shrink(self, file: File) -> int:
        """How much smaller an image may be decoded, leaving three pixels for each that we keep.

        A side that does not divide evenly shifts the picture a little, so that needs much more to spare.
        """
        rows, columns = self.preprocessing.resized(file.height, file.width)
        spare = min(file.height / rows, file.width / columns) / 3
        even = (n for n in (8, 4, 2) if n * (1 if file.height % n == file.width % n == 0 else 4) <= spare)
        return next(even, 1)

    def _decode_jpegs(self, files: dict[int, File], out: torch.Tensor) -> dict[int, File]:
        """Decode with libjpeg-turbo or nvJPEG. Returns the files that were refused, for Pillow to judge."""
        encoded = [torch.frombuffer(bytearray(file.data), dtype=torch.uint8) for file in files.values()]
        view = self.preprocessing
        try:
            decoded = decode_jpeg(encoded, device=self.device)
            images = {row: image.permute(1, 2, 0) for row, image in zip(files, decoded, strict=True)}
            if self._kernel and (usual := [row for row in images if view.covers(*images[row].shape[:2])]):
                self._kernel(out, {row: images.pop(row) for row in usual}, view)
            self._place(images, out)
            if out.is_cuda:  # the decoder's own stream may reuse these images' memory once they are dropped
                torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError:  # a bad file, and it does not say which; or no room on the GPU
            return files
        return {}

    def _decode_others(self, files: dict[int, File], out: torch.Tensor) -> dict[int, Failure]:
        decoded, failures = {}, {}
        for row, file in files.items():
            try:
                decoded[row] = torch.from_numpy(np.array(decode.decode(file.data, file.whites, self._shrink(file))))
            except BadImage as error:
                failures[row] = Failure(file.path, str(error), file.id)
        self._place(decoded, out)
        return failures

    def _place(self, decoded: dict[int, torch.Tensor], out: torch.Tensor) -> None:
        """Crop (h, w, 3) images into their rows of `out`, with one call for all of a size."""
        by_shape = defaultdict(list)
        for row, image in decoded.items():
            by_shape[image.shape].append(row)
        stacks = (torch.stack([decoded[row] for row in rows]).permute(0, 3, 1, 2) for rows in by_shape.values())
        if by_shape:
            cropped = torch.cat([self.preprocessing.crop(stack) for stack in stacks])
            out[[row for rows in by_shape.values() for row in rows]] = cropped.to(out.device)


def workers() -> int:
    """How many threads to work on. Torch's own count honours OMP_NUM_THREADS."""
    return min(cores(), torch.get_num_threads(), _MAX_THREADS)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """`map_ahead` for torch code: the threads divide the cores between them instead of each taking all."""
    before, count = torch.get_num_threads(), workers()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def begin() -> None:
        torch.set_num_threads(before // count)
        if gpu is not None:  # a new thread is on the first GPU, whichever its rank has
            torch.cuda.set_device(gpu)

    try:
        yield from map_ahead(function, items, count, begin)
    finally:
        torch.set_num_threads(before)  # new threads inherit the last count set by any


def as_a_worker(function: Callable[[Item], Result], item: Item) -> Result:
    """On this thread, with the share of the cores that one of `in_parallel`'s has. Compiled code depends on that."""
    before = torch.get_num_threads()
    torch.set_num_threads(before // workers())
    try:
        return function(item)
    finally:
        torch.set_num_threads(before)


def _groups(files: dict[int, File], most_pixels: int) -> Iterator[dict[int, File]]:
    return map(dict, grouped(files.items(), lambda item: item[1].width * item[1].height, most_pixels))


@cache
def _ragged_kernel(view: Preprocessing, device: torch.device) -> Callable[..., None] | None:
    """The kernel, if Triton can build it here and it agrees with torch."""
    shape = 2 * view.size[0] + 1, 2 * view.size[1] + 1
    image = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).to(device)
    out = image.new_zeros(1, *view.size, 3).permute(0, 3, 1, 2)
    with suppress(Exception):  # no Triton, or no C compiler for its launcher
        from nslabels.vision.resize_kernel import crop_into

        if view.covers(*shape):
            crop_into(out, {0: image}, view)
            if (out.int() - view.crop(image.permute(2, 0, 1)[None])).abs().max() <= 1:
                return crop_into
    return None
