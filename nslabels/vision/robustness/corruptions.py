"""ImageNet-C's corruptions, from the `imagecorruptions` library, made repeatable."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nslabels.errors import NslabelsError, first_line

# The benchmark's 15 kinds, each with AlexNet's mean error on ImageNet-C, by which published figures are divided.
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
KINDS = tuple(ALEXNET_ERRORS)
SEVERITIES = (1, 2, 3, 4, 5)
MIN_SIDE = 32
_OWN_GENERATOR = ("impulse_noise", "glass_blur")


def extra(module: str) -> Any:
    """Return a library of the `robustness` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NslabelsError(
            f"This needs the extra `robustness` ({first_line(error)}): run `pip install imagecorruptions-imaug joblib`."
            " On a server, OpenCV also needs the system's libgl1 and libglib2.0-0."
        ) from None


def corrupt(images: NDArray[np.uint8], ids: list[int], kind: str, seed: int) -> NDArray[np.uint8]:
    """Return (severities, n, h, w, 3) for (n, h, w, 3). An image's noise follows from `seed` and its id alone.

    The library draws from NumPy's global generator, so this is for one thread of a process at a time.
    """
    library = extra("imagecorruptions")
    state = np.random.get_state()
    result = np.empty((len(SEVERITIES), *images.shape), np.uint8)
    try:
        for severity in SEVERITIES:
            for row, (image, number) in enumerate(zip(images, ids, strict=True)):
                image_seed = int(
                    np.random.SeedSequence([seed, number, KINDS.index(kind), severity]).generate_state(1)[0]
                )
                np.random.seed(image_seed)
                options = {"seed": image_seed} if kind in _OWN_GENERATOR else {}
                result[severity - 1, row] = library.corrupt(image, severity, kind, **options)
    finally:
        np.random.set_state(state)
    return result
