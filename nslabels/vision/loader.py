"""The one image path, for every command on any device: read, decode, resize and crop, batch."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.reader import File, Reader
from nslabels.store.tables import Ids
from nslabels.threads import cores, grouped, map_ahead
from nslabels.vision import libraries
from nslabels.vision.device import to_device
from nslabels.vision.fast_paths import FastPath, Paths, failure_reason, note_once
from nslabels.vision.hardware import Hardware, hardware
from nslabels.vision.preprocessing import Preprocessing

LOADING_PATHS = frozenset({FastPath.REDUCED, FastPath.LIBJPEG, FastPath.NVJPEG, FastPath.KERNEL})
_MAX_THREADS = 16
_MAX_GPU_REDUCTION = 24  # CUDA's antialiased resize fails on more
# nvJPEG fills in colour between samples differently from libjpeg. In a small image that changes labels.
MIN_GPU_SIDE = 128


@dataclass(frozen=True)
class Batch:
    """Images at a model's size."""

    ids: Ids
    pixels: Tensor  # uint8 (n, 3, h, w), channels last, on the loader's device
    usable: NDArray[np.bool_]  # the others are black, and are in `failures`
    failures: list[Failure]

    @classmethod
    def of(cls, pixels: Tensor) -> "Batch":
        return cls(np.arange(len(pixels)), pixels, np.ones(len(pixels), bool), [])

    @property
    def usable_pixels(self) -> Tensor:
        return self.claim()[to_device(np.flatnonzero(self.usable), self.pixels.device)]

    def claim(self) -> Tensor:
        """Return the pixels, for use on this thread. CUDA must be told, or it may reuse their memory too early."""
        if self.pixels.is_cuda:
            self.pixels.record_stream(torch.cuda.current_stream(self.pixels.device))
        return self.pixels


@dataclass(frozen=True)
class Fetched:
    """A batch that has been read and not yet decoded."""

    ids: Ids
    files: dict[int, File | Failure]  # by row
    crop_rows: Ids  # the rows whose crops the store keeps
    crops: pa.ChunkedArray | None


class _Plan(NamedTuple):
    """How images of one size are decoded."""

    decoder: FastPath | None  # for a plain JPEG; None is Pillow, which takes every other file
    shrink: int  # how many times smaller Pillow may decode it
    window: tuple[int, int, int, int] | None  # for the resize kernel, if that can crop it


class Loader:
    """Turns ids into batches. Its methods are safe to call from several threads.

    It takes the fast `paths` that a check has passed. Without any, it decodes on the host.
    """

    def __init__(
        self,
        files: Reader,
        preprocessing: Preprocessing,
        device: torch.device,
        paths: Paths | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        self.device = hardware(device).loading_device
        self.paths = LOADING_PATHS & (_host_paths() if paths is None else paths)
        self.used: Counter[FastPath] = Counter()  # images, roughly: the threads don't lock it
        self.errors: dict[FastPath, Exception] = {}  # the last that each path raised
        self._files = files
        self._reporter = reporter or Reporter()
        self._hardware = hardware(self.device)
        self._crops = files.crops(preprocessing.geometry)
        self._decoders = threading.Semaphore(self._hardware.jpeg_decoders(_MAX_THREADS))
        self._plan = lru_cache(1 << 16)(partial(_plan, preprocessing, self.paths))

    def load(self, ids: Ids) -> Batch:
        return self.decode(self.read(ids))

    def read(self, ids: Ids) -> Fetched:
        """Return each image's kept crop, or else its file."""
        kept = self._crops.positions(ids) >= 0 if self._crops else np.zeros(len(ids), bool)
        crops = self._crops.take(ids[kept], ["rgb"])["rgb"] if self._crops and kept.any() else None
        rows = np.flatnonzero(~kept)
        files = self._files.read(ids[rows]) if len(rows) else []
        return Fetched(ids, dict(zip(rows.tolist(), files, strict=True)), np.flatnonzero(kept), crops)

    def decode(self, fetched: Fetched) -> Batch:
        failures: dict[int, Failure] = {}
        by_decoder: dict[FastPath | None, dict[int, File]] = defaultdict(dict)
        for row, file in fetched.files.items():
            if isinstance(file, Failure):
                failures[row] = file
            else:
                by_decoder[self._plan(file.height, file.width).decoder if file.plain else None][row] = file

        with self._hardware.loading():
            out = torch.zeros(len(fetched.ids), *self.preprocessing.size, 3, dtype=torch.uint8, device=self.device)
            self._copy_crops(fetched, out)
            refused: dict[FastPath, dict[int, File]] = {}
            for decoder in (FastPath.NVJPEG, FastPath.LIBJPEG):
                refused[decoder] = self._decode_jpegs(decoder, by_decoder[decoder], out)
                by_decoder[None] |= refused[decoder]
            for group in _groups(by_decoder[None], Hardware.pixels_at_once):
                failures |= self._decode_with_pillow(group, out)

        for decoder, files in refused.items():
            if files.keys() - failures.keys():  # so it was not the file's fault
                self._report_fallback(decoder)
        usable = np.ones(len(fetched.ids), bool)
        usable[list(failures)] = False
        return Batch(fetched.ids, out.permute(0, 3, 1, 2), usable, [failures[row] for row in sorted(failures)])

    def _copy_crops(self, fetched: Fetched, out: Tensor) -> None:
        if fetched.crops is not None:
            staged = self._hardware.staging(len(fetched.crop_rows), *out.shape[1:])
            for row, value in zip(staged.flatten(1).numpy(), fetched.crops, strict=True):
                row[:] = np.frombuffer(value.as_buffer(), np.uint8)
            out[to_device(fetched.crop_rows, self.device)] = self._hardware.upload(staged)

    def _decode_jpegs(self, decoder: FastPath, files: dict[int, File], out: Tensor) -> dict[int, File]:
        """Fill these rows of `out` with nvJPEG or libjpeg-turbo. Return the files that it refused."""
        refused: dict[int, File] = {}
        if decoder is FastPath.LIBJPEG:
            for group in _groups(files, Hardware.pixels_at_once):
                refused |= self._decode_group(decoder, group, out)
            return refused
        for group in _groups(files, self._hardware.pixels_at_once):
            with self._decoders:
                refused |= self._decode_group(decoder, group, out)
                self._hardware.wait()  # so that only the threads in here hold full-size images
        return refused

    def _decode_group(self, decoder: FastPath, files: dict[int, File], out: Tensor) -> dict[int, File]:
        decode_jpeg = libraries.torchcodec().module.decode_jpeg
        encoded = [torch.frombuffer(file.data, dtype=torch.uint8) for file in files.values()]
        device = self.device if decoder is FastPath.NVJPEG else "cpu"
        try:
            images = dict(zip(files, decode_jpeg(encoded, device=device), strict=True))
            if decoder is FastPath.NVJPEG and FastPath.KERNEL in self.paths:
                images = self._resize_with_kernel(images, out)
            self._resize_with_torch(images, out)
        except RuntimeError as error:  # a bad file, and it does not say which; or no room on the GPU
            self.errors[decoder] = error.with_traceback(None)  # whose frames hold the images
        else:
            self.used[decoder] += len(files)
            return {}
        if len(files) == 1:
            return files
        items = list(files.items())
        middle = len(items) // 2
        first = self._decode_group(decoder, dict(items[:middle]), out)
        return first | self._decode_group(decoder, dict(items[middle:]), out)

    def _decode_with_pillow(self, files: dict[int, File], out: Tensor) -> dict[int, Failure]:
        """Fill these rows of `out`, and return those that failed."""
        images: dict[int, Tensor] = {}
        failures: dict[int, Failure] = {}
        for row, file in files.items():
            shrink = self._plan(file.height, file.width).shrink
            try:
                images[row] = torch.from_numpy(np.array(decode.decode(file.data, file.whites, shrink))).permute(2, 0, 1)
            except BadImage as error:
                failures[row] = Failure(file.path, str(error), file.id)
            self.used[FastPath.REDUCED] += shrink > 1
        self._resize_with_torch(images, out)
        return failures

    def _resize_with_kernel(self, images: dict[int, Tensor], out: Tensor) -> dict[int, Tensor]:
        """Crop (3, h, w) images into their rows of `out` in one launch. Return those that it can't take."""
        windows = {}
        for row, image in images.items():
            _, height, width = image.shape
            if window := self._plan(height, width).window:
                windows[row] = window
        if windows:
            taken = [images.pop(row) for row in windows]
            libraries.resize_kernel().module.crop_into(out, windows.keys(), taken, windows.values(), self.preprocessing)
            self.used[FastPath.KERNEL] += len(taken)
        return images

    def _resize_with_torch(self, images: dict[int, Tensor], out: Tensor) -> None:
        """Crop (3, h, w) images into their rows of `out`, with one call for all of a size."""
        if not images:
            return
        rows_by_shape = defaultdict(list)
        for row, image in images.items():
            rows_by_shape[image.shape].append(row)
        crops = []
        for rows in rows_by_shape.values():
            channels_last = torch.stack([images[row].permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)
            crops.append(self.preprocessing.crop(channels_last).permute(0, 2, 3, 1))
        cropped = torch.cat(crops)
        order = to_device(np.concatenate(list(rows_by_shape.values())), self.device)
        out[order] = self._hardware.upload(cropped) if cropped.is_cpu else cropped

    def _report_fallback(self, decoder: FastPath) -> None:
        reason = failure_reason(self.errors[decoder])
        note_once(self._reporter, f"Pillow decodes some JPEGs in place of {decoder.value}, more slowly: {reason}.")


def _host_paths() -> Paths:
    return frozenset([FastPath.REDUCED] if libraries.torchcodec().failure else [FastPath.REDUCED, FastPath.LIBJPEG])


def _plan(view: Preprocessing, paths: Paths, height: int, width: int) -> _Plan:
    resized = view.resized(height, width)
    reductions = height / resized[0], width / resized[1]
    shrink = _shrink(height, width, min(reductions)) if FastPath.REDUCED in paths else 1
    if FastPath.NVJPEG in paths and max(reductions) <= _MAX_GPU_REDUCTION and min(height, width) >= MIN_GPU_SIDE:
        window = (*resized, *view.corner(resized)) if view.covers(height, width) else None
        return _Plan(FastPath.NVJPEG, shrink, window)
    return _Plan(FastPath.LIBJPEG if FastPath.LIBJPEG in paths and shrink == 1 else None, shrink, None)


def _shrink(height: int, width: int, reduction: float) -> int:
    """Return how much smaller an image may be decoded, leaving three pixels for each that is kept.

    A side that does not divide evenly shifts the picture a little, so that needs four times as much to spare.
    """
    for factor in (8, 4, 2):
        divides = height % factor == width % factor == 0
        if factor * (1 if divides else 4) <= reduction / 3:
            return factor
    return 1


def _groups(files: dict[int, File], max_pixels: int) -> Iterator[dict[int, File]]:
    return map(dict, grouped(files.items(), lambda item: item[1].width * item[1].height, max_pixels))


def workers() -> int:
    """Return how many threads to work on. Torch's own count honours OMP_NUM_THREADS."""
    return min(cores(), torch.get_num_threads(), _MAX_THREADS)


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Run `map_ahead` for torch code: the threads divide the cores between them instead of each taking all."""
    before = torch.get_num_threads()
    count = workers()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def begin() -> None:
        torch.set_num_threads(before // count)
        if gpu is not None:  # a new thread is on the first GPU, whichever its rank has
            torch.cuda.set_device(gpu)

    try:
        yield from map_ahead(function, items, count, begin)
    finally:
        torch.set_num_threads(before)  # new threads inherit the last count set by any


def as_a_worker[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Call `function` on this thread, with the share of the cores that one of `in_parallel`'s has."""
    before = torch.get_num_threads()
    torch.set_num_threads(before // workers())
    try:
        return function(item)
    finally:
        torch.set_num_threads(before)
