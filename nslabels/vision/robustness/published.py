"""The published test sets, read where they lie in their own layouts. Nothing of them is added to the store."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io.cells import class_name
from nslabels.progress import Reporter
from nslabels.sources import layout
from nslabels.sources.folders import walk
from nslabels.store import failures
from nslabels.store.reader import File, PathReader
from nslabels.vision.loader import Loader, in_parallel
from nslabels.vision.robustness import corruptions
from nslabels.vision.robustness.suites import CPU, Suite, Trial, square

CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_IMAGENET_P = (
    *("gaussian_noise", "shot_noise", "motion_blur", "zoom_blur", "snow"),
    *("brightness", "translate", "rotate", "tilt", "scale"),
)
_AT_ONCE = 256


@dataclass(frozen=True)
class Folder:
    """Images in one sub-folder for each class, as in ImageNet-A."""

    paths: list[str]
    classes: list[str]  # of each


@dataclass(frozen=True)
class Stressed:
    """A set that is corrupted or perturbed already."""

    trials: Suite
    classes: list[str]


def sample(count: int, limit: int | None, seed: int) -> np.ndarray:
    """Sorted places among `count`: at most `limit` of them."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def read(folder: Path, names: list[str] | None, limit: int | None, seed: int, reporter: Reporter) -> Folder | Stressed:
    """`names` are those of a set whose labels are numbers."""
    require(folder.is_dir(), f"There is no folder {folder}. --data takes the top folder of a test set, unpacked.")
    if (folder / "labels.npy").is_file():
        return _arrays(folder, names, limit, seed)
    require(names is None, "--classes names the labels of a labels.npy, and this set has none.")
    files = [name for name in walk(folder, Path()) if layout.is_image(name) or layout.kind_of(name) == ".mp4"]
    require(files, f"There are no images, clips or labels.npy in {folder}.")
    # The archives of ImageNet-C unpack to a folder for each group of kinds, so count from the file up.
    parts = [(folder / name).parts for name in files]
    if not any(map(layout.is_image, files)):
        return _clips(_grouped(parts, slice(-3, -2), limit, seed))
    parts = [path for path in parts if layout.is_image(path[-1])]
    least = 3 if folder.name in corruptions.KINDS else 4  # one kind's own folder will do
    if all(len(path) - len(folder.parts) >= least and path[-3] in tuple("12345") for path in parts):
        return _corrupted(_grouped(parts, slice(-4, -2), limit, seed), reporter)
    classes = [layout.first_folder(name) for name in files if layout.is_image(name)]
    require(None not in classes, f"Some images in {folder} have no class. Put each in its class's sub-folder.")
    layout.require_classes(folder, set(classes), "Name one of them with --data.")
    return Folder([str(Path(*path)) for path in parts], [class_name(str(name)) for name in classes])


Groups = dict[tuple[str, ...], list[Path]]


def _grouped(parts: list[tuple[str, ...]], key: slice, limit: int | None, seed: int) -> Groups:
    groups: Groups = defaultdict(list)
    for path in parts:
        groups[path[key]].append(Path(*path))
    return {name: [paths[row] for row in sample(len(paths), limit, seed)] for name, paths in groups.items()}


def _classes(paths: list[Path]) -> np.ndarray:
    return np.array([class_name(path.parent.name) for path in paths], object)


def _stressed(suite: str, trials: Iterator[Trial], groups: Groups, standard: tuple[str, ...]) -> Stressed:
    sizes = list(map(len, groups.values()))
    classes = sorted({name for paths in groups.values() for name in _classes(paths)})
    return Stressed(Suite(suite=suite, trials=trials, images=min(sizes), total=sum(sizes), standard=standard), classes)


def _corrupted(groups: Groups, reporter: Reporter) -> Stressed:
    """`<kind>/<severity>/<class>/<image>`, cropped already."""
    partial = sorted(
        {kind for kind, _ in groups for level in corruptions.SEVERITIES if (kind, str(level)) not in groups}
    )
    require(
        not partial, f"A corruption's error is the mean over severities 1 to 5. Some are missing: {listing(partial)}."
    )

    def trials() -> Iterator[Trial]:
        for (kind, severity), paths in groups.items():
            files, truth, failed = PathReader(list(map(str, paths))), _classes(paths), []
            sides = [file.height for file in files.read(np.arange(min(8, len(paths)))) if isinstance(file, File)]
            loader = Loader(files, square(max(sides, default=224)), CPU)
            for batch in in_parallel(loader.load, np.array_split(np.arange(len(paths)), -(-len(paths) // _AT_ONCE))):
                failed += batch.failures
                yield Trial(kind, int(severity), truth[batch.ids[batch.usable]], batch.usable_pixels)
            if len(failed) == len(paths):
                raise NslabelsError(f"{failures.describe(failed)} Unpack the set again.")
            if failed:
                reporter.note(failures.describe(failed))

    return _stressed("corruptions", trials(), groups, corruptions.KINDS)


def _clips(groups: Groups) -> Stressed:
    """`<kind>/<class>/<clip>.mp4`."""
    cv2 = corruptions.extra("cv2")

    def frames(path: Path) -> torch.Tensor:
        clip, found = cv2.VideoCapture(str(path)), []
        while (frame := clip.read()[1]) is not None:
            found.append(frame[:, :, ::-1])
        clip.release()
        require(len(found) > 1, f"{path} is not a clip of two frames or more. Unpack the set again, or remove it.")
        return torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2)

    trials = (Trial(kind, None, _classes([path]), frames(path)) for (kind,), paths in groups.items() for path in paths)
    return _stressed("perturbations", trials, groups, _IMAGENET_P)


def _arrays(folder: Path, names: list[str] | None, limit: int | None, seed: int) -> Stressed:
    """`labels.npy`, and for each kind an array that has the same images at each severity in turn."""
    arrays = {}
    for path in sorted(folder.glob("[!.]*.npy")):
        try:
            arrays[path.stem] = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise NslabelsError(f"Can't read {path}: {first_line(error)}") from None
    labels, names = arrays.pop("labels"), names or CIFAR_CLASSES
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
    count, truth = len(labels) // 5, np.array(names, object)[labels]
    chosen = sample(count, limit, seed)
    trials = (
        Trial(kind, level, truth[rows], torch.from_numpy(np.array(images[rows])).permute(0, 3, 1, 2))
        for kind, images in arrays.items()
        for level in corruptions.SEVERITIES
        for rows in np.array_split(chosen + (level - 1) * count, -(-len(chosen) // (4 * _AT_ONCE)))
    )
    total = len(chosen) * 5 * len(arrays)
    made = Suite(suite="corruptions", trials=trials, images=len(chosen), total=total, standard=corruptions.KINDS)
    return Stressed(made, names)
