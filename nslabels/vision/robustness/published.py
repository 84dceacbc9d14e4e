"""ImageNet-C, CIFAR-10-C and ImageNet-P, read where they lie in their own layouts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io.cells import class_name
from nslabels.io.class_files import read_classes
from nslabels.options.base import Location
from nslabels.progress import Reporter
from nslabels.sources import layout
from nslabels.sources.folders import walk
from nslabels.store import failures
from nslabels.store.reader import File, PathReader
from nslabels.vision.loader import Loader, in_parallel
from nslabels.vision.robustness import corruptions
from nslabels.vision.robustness.suites import CPU, Suite, SuiteBatch, square

CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_IMAGENET_P = (
    *("gaussian_noise", "shot_noise", "motion_blur", "zoom_blur", "snow"),
    *("brightness", "translate", "rotate", "tilt", "scale"),
)
_AT_ONCE = 256


@dataclass(frozen=True)
class Benchmark:
    """This is a published set whose images are corrupted or perturbed already."""

    suite: Suite
    classes: list[str]


def sample(count: int, limit: int | None, seed: int) -> np.ndarray:
    """Return at most `limit` indices below `count`, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def read(folder: Path, classes: Location | None, limit: int | None, seed: int, reporter: Reporter) -> Benchmark | None:
    """Return the benchmark in a folder, or None if it has none of their layouts. `classes` is for a labels.npy."""
    if not folder.is_dir():
        return None
    if (folder / "labels.npy").is_file():
        return _cifar_c(folder, read_classes(classes) if classes else CIFAR_CLASSES, limit, seed)
    files = list(walk(folder, Path()))
    # The archives of ImageNet-C unpack to a folder for each group of kinds, so count from the file up.
    images = [(folder / name).parts for name in files if layout.is_image(name)]
    if not images:
        clips = [(folder / name).parts for name in files if layout.kind_of(name) == ".mp4"]
        return _imagenet_p(_grouped(clips, slice(-3, -2), limit, seed)) if clips else None
    min_depth = 3 if folder.name in corruptions.KINDS else 4  # one kind's own folder will do
    if all(len(path) - len(folder.parts) >= min_depth and path[-3] in tuple("12345") for path in images):
        return _imagenet_c(_grouped(images, slice(-4, -2), limit, seed), reporter)
    return None


Groups = dict[tuple[str, ...], list[Path]]


def _grouped(parts: list[tuple[str, ...]], key: slice, limit: int | None, seed: int) -> Groups:
    groups: Groups = defaultdict(list)
    for path in parts:
        groups[path[key]].append(Path(*path))
    return {name: [paths[row] for row in sample(len(paths), limit, seed)] for name, paths in groups.items()}


def _classes(paths: list[Path]) -> np.ndarray:
    return np.array([class_name(path.parent.name) for path in paths], object)


def _benchmark(name: str, batches: Iterator[SuiteBatch], groups: Groups, standard: tuple[str, ...]) -> Benchmark:
    sizes = list(map(len, groups.values()))
    classes = sorted({label for paths in groups.values() for label in _classes(paths)})
    return Benchmark(Suite(name=name, batches=batches, images=min(sizes), total=sum(sizes), standard=standard), classes)


def _imagenet_c(groups: Groups, reporter: Reporter) -> Benchmark:
    """Read `<kind>/<severity>/<class>/<image>`, cropped already."""
    incomplete = sorted(
        {kind for kind, _ in groups for level in corruptions.SEVERITIES if (kind, str(level)) not in groups}
    )
    require(
        not incomplete,
        f"A corruption's error is the mean over severities 1 to 5. Some are missing: {listing(incomplete)}.",
    )

    def batches() -> Iterator[SuiteBatch]:
        for (kind, severity), paths in groups.items():
            files = PathReader(list(map(str, paths)))
            truth = _classes(paths)
            failed = []
            sides = [file.height for file in files.read(np.arange(min(8, len(paths)))) if isinstance(file, File)]
            loader = Loader(files, square(max(sides, default=224)), CPU)
            for batch in in_parallel(
                loader.load, np.array_split(np.arange(len(paths)), math.ceil(len(paths) / _AT_ONCE))
            ):
                failed += batch.failures
                yield SuiteBatch(kind, int(severity), truth[batch.ids[batch.usable]], batch.usable_pixels)
            if len(failed) == len(paths):
                raise NslabelsError(f"{failures.describe(failed)} Unpack the set again.")
            if failed:
                reporter.note(failures.describe(failed))

    return _benchmark("corruptions", batches(), groups, corruptions.KINDS)


def _imagenet_p(groups: Groups) -> Benchmark:
    """Read `<kind>/<class>/<clip>.mp4`."""
    cv2 = corruptions.extra("cv2")

    def frames(path: Path) -> torch.Tensor:
        clip = cv2.VideoCapture(str(path))
        found = []
        while (frame := clip.read()[1]) is not None:
            found.append(frame[:, :, ::-1])
        clip.release()
        require(len(found) > 1, f"{path} is not a clip of two frames or more. Unpack the set again, or remove it.")
        return torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2)

    batches = (
        SuiteBatch(kind, None, _classes([path]), frames(path)) for (kind,), paths in groups.items() for path in paths
    )
    return _benchmark("perturbations", batches, groups, _IMAGENET_P)


def _cifar_c(folder: Path, names: list[str], limit: int | None, seed: int) -> Benchmark:
    """Read `labels.npy`, and for each kind an array that has the same images at each severity in turn."""
    arrays = {}
    for path in sorted(folder.glob("[!.]*.npy")):
        try:
            arrays[path.stem] = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise NslabelsError(f"Can't read {path}: {first_line(error)}") from None
    labels = arrays.pop("labels")
    require(arrays, f"{folder} has labels.npy, but no array of images beside it.")
    require(
        labels.ndim == 1
        and labels.dtype.kind in "iu"
        and len(labels)
        and 0 <= labels.min() <= labels.max() < len(names),
        f"The labels in {folder} are not numbers from 0 to {len(names) - 1}. Name their classes with --classes FILE.",
    )
    for kind, images in arrays.items():
        require(
            images.dtype == np.uint8 and images.shape[::3] == (len(labels), 3) and len(labels) % 5 == 0,
            f"{kind}.npy should be uint8 of shape ({len(labels)}, h, w, 3), with 5 severities of each image. "
            f"It is {images.dtype} of shape {images.shape}.",
        )
    count = len(labels) // 5
    truth = np.array(names, object)[labels]
    chosen = sample(count, limit, seed)
    batches = (
        SuiteBatch(kind, level, truth[rows], torch.from_numpy(np.array(images[rows])).permute(0, 3, 1, 2))
        for kind, images in arrays.items()
        for level in corruptions.SEVERITIES
        for rows in np.array_split(chosen + (level - 1) * count, math.ceil(len(chosen) / (4 * _AT_ONCE)))
    )
    total = len(chosen) * 5 * len(arrays)
    suite = Suite(name="corruptions", batches=batches, images=len(chosen), total=total, standard=corruptions.KINDS)
    return Benchmark(suite, names)
