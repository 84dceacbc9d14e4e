"""`doctor`: the devices, each fast path checked by itself, and the rate of each stage of inference."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import chain, cycle, repeat, takewhile

import numpy as np
import pyarrow as pa
import timm
import torch
from PIL import Image

from nslabels.errors import require
from nslabels.options.hardware import DoctorOptions
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.reader import ImageReader, PathReader, Reader
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.device import pick_device, pick_precision, seeded
from nslabels.vision.encoder import Encoder
from nslabels.vision.fast_paths import FP32_LIMIT, PLAIN, Check, FastPath, compare
from nslabels.vision.hardware import hardware
from nslabels.vision.loader import Loader, in_parallel, workers
from nslabels.vision.predictor import Predictor
from nslabels.vision.preprocessing import Preprocessing

STAGE_SECONDS = 1.0
_MADE_UP = 32  # images
_CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `doctor` found."""

    ok: bool  # whether the device gives the CPU's answers
    libraries: dict[str, str | None]  # their versions
    devices: pa.Table  # device, name, memory_gb, in_use
    device: str
    precision: str
    threads: int
    model: str
    own_images: bool  # whether they were the store's
    distance_from_cpu: float | None  # None on the CPU itself
    paths: pa.Table  # path, in_use, distance, why_not
    rates: dict[str, float]  # images a second for read, decode and model
    notes: list[str]


def doctor(options: DoctorOptions) -> Diagnosis:
    """Run the checks that every job starts with, one path at a time, and time each stage by itself."""
    store = Store.open(options.store) if options.store else Store()
    reporter = Reporter(options.progress)
    device = pick_device(options.device)
    make_encoder = _encoder_maker(store, options.model)
    precision = pick_precision(options.precision, device)
    encoder = make_encoder(device, precision, reporter, batch_size=options.batch_size, compile=options.compile)
    encoder.paths.thorough = True
    with ExitStack() as stack:
        ids = _ids(store)
        own_images = bool(len(ids))
        files: Reader
        if own_images:
            files = ImageReader(Images(store))
        else:
            files = PathReader(_write_photos(stack.enter_context(tempfile.TemporaryDirectory())))
            ids = np.arange(_MADE_UP)
        encoder.prepare(files, ids)
        require(encoder.sample, "None of the images tried can be read. `nslabels verify --images` says why.")
        assert encoder.sample
        against_cpu = Check(None)
        if device.type != "cpu":
            pixels = encoder.sample.pixels(PLAIN)
            on_cpu = make_encoder(_CPU, "fp32", reporter)
            against_cpu = compare(encoder.plain_answers(pixels), on_cpu.plain_answers(pixels), FP32_LIMIT)
        rates = _rates(encoder, Loader(files, encoder.preprocessing, device, encoder.paths.in_use, reporter), ids)
    return Diagnosis(
        ok=against_cpu.reason is None,
        libraries=_libraries(),
        devices=_devices(device),
        device=str(device),
        precision=encoder.precision,
        threads=workers(),
        model=encoder.name,
        own_images=own_images,
        distance_from_cpu=against_cpu.distance,
        paths=_paths(encoder),
        rates=rates,
        notes=reporter.notes,
    )


def _encoder_maker(store: Store, name: str | None) -> Callable[..., Encoder]:
    if name or (store.exists and store.promoted_model()):
        return partial(Predictor, models.load(store, name))
    # Untrained, its probabilities are all alike. So it runs as an encoder, whose logits themselves are compared.
    with seeded(_CPU, 0):
        network = timm.create_model("resnet18", zero_init_last=False).eval()
    return partial(Encoder, network, Preprocessing.of(network), name="an untrained resnet18")


def _ids(store: Store) -> Ids:
    """Return the images that `infer` would label, or else any that the store has."""
    if not store.exists:
        return np.empty(0, np.int64)
    images = Images(store)
    return images.ids(TO_LABEL if images.has(TO_LABEL) else "split <> 'gone'")


def _write_photos(folder: str) -> list[str]:
    """Write JPEGs of ImageNet's usual sizes, with smooth colour and fine grain as photos have."""
    rng = np.random.default_rng(0)
    paths = [os.path.join(folder, f"{number}.jpg") for number in range(_MADE_UP)]
    for path, (width, height) in zip(paths, cycle([(500, 375), (375, 500), (500, 333)])):
        colours = Image.fromarray(rng.integers(40, 216, (6, 6, 3), np.uint8)).resize((width, height))
        grain = rng.integers(0, 24, (height, width, 1), np.uint8)
        Image.fromarray(np.asarray(colours).clip(0, 231) + grain).save(path, quality=90)
    return paths


def _rates(encoder: Encoder, loader: Loader, ids: Ids) -> dict[str, float]:
    size = encoder.batch_size
    fetched = loader.read(np.resize(ids, size))
    pixels = loader.decode(fetched).claim()
    # Reading goes on through the images, since the system caches a file that is read twice.
    batches = (np.resize(ids[start : start + size], size) for start in cycle(range(0, len(ids), size)))
    # On a CPU each thread runs a batch of its own, and a GPU is waited for less often.
    several = torch.cat([pixels] * workers())
    encoder.encode_pixels(several)  # which tunes the kernels for this shape
    return {
        "read": size * _calls_a_second(partial(in_parallel, loader.read), batches),
        "decode": size * _calls_a_second(partial(in_parallel, loader.decode), repeat(fetched)),
        "model": len(several) * _calls_a_second(partial(map, encoder.encode_pixels), repeat(several)),
    }


def _calls_a_second[Item](run: Callable[[Iterable[Item]], Iterator[object]], items: Iterator[Item]) -> float:
    first = next(items)
    started = time.perf_counter()
    in_time = takewhile(lambda _: time.perf_counter() - started < STAGE_SECONDS, items)
    calls = sum(1 for _ in run(chain([first], in_time)))
    return calls / (time.perf_counter() - started)


def _libraries() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"torch": str(torch.__version__)}
    for name in ("timm", "torchcodec", "triton", "openvino", "pillow"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def _devices(chosen: torch.device) -> pa.Table:
    devices = [_CPU, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        devices.append(torch.device("mps", 0))
    found = list(map(hardware, devices))
    return pa.table(
        {
            "device": list(map(str, devices)),
            "name": [each.name for each in found],
            "memory_gb": pa.array([each.memory and round(each.memory / 2**30) for each in found], pa.int64()),
            "in_use": [device == chosen for device in devices],
        }
    )


def _paths(encoder: Encoder) -> pa.Table:
    not_tried = Check(None, "only a long job repays it, and --compile checks it now")
    checks = [encoder.paths.checks.get(path, not_tried) for path in FastPath]
    return pa.table(
        {
            "path": [path.value for path in FastPath],
            "in_use": [path in encoder.paths.in_use for path in FastPath],
            "distance": pa.array([check.distance for check in checks], pa.float64()),
            "why_not": pa.array([check.reason for check in checks], pa.string()),
        }
    )
