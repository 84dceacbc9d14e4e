"""`load_model`: a model that stays in memory, and classifies paths, PIL images or arrays."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.options.shared import DeviceOptions
from nslabels.progress import Reporter
from nslabels.sources.entries import Entry
from nslabels.sources.entry_reader import EntryReader
from nslabels.store import Store
from nslabels.store.model_files import white_levels
from nslabels.threads import grouped
from nslabels.vision import models
from nslabels.vision.device import pick_device, pick_precision
from nslabels.vision.loader import Loader, in_parallel
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor

OneImage = str | os.PathLike[str] | bytes | Image.Image
_AT_ONCE = 1024  # images


@dataclass(frozen=True)
class Prediction:
    """One image's likeliest class, that class's probability, and every class's."""

    label: str
    conf: float
    probs: dict[str, float] = field(repr=False)  # the likeliest first


class LoadedModel:
    """A classifier that decodes, resizes and normalises images as its training did.

    An image is a path, a file's bytes, a PIL image, or a uint8 array of shape (h, w), (h, w, 3) or (h, w, 4).
    Several are any iterable of those, or one (n, h, w, 3) array. One that can't be used raises `NslabelsError`.
    """

    def __init__(self, name: str | None, options: DeviceOptions) -> None:
        store = Store(options.store)
        device = pick_device(options.device)
        classifier = load_classifier(store, name)
        self.name = classifier.name
        self.classes = classifier.classes
        self._view = classifier.preprocessing
        self._whites = white_levels(store, name)
        self._predictor = ProbabilityPredictor(
            classifier, device, pick_precision(options.precision, device), Reporter()
        )

    def __repr__(self) -> str:
        return f"<nslabels model {self.name}: {len(self.classes):,} classes, on {self._predictor.device}>"

    @overload
    def predict(self, images: OneImage) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: NDArray[np.uint8]) -> Any: ...
    @overload
    def predict(self, images: Iterable[OneImage | NDArray[np.uint8]]) -> list[Prediction]: ...

    def predict(self, images: Any) -> Any:
        """Return the `Prediction` for one image, or a list of them for several."""
        probs = self.probabilities(images)
        return self._prediction(probs) if probs.ndim == 1 else list(map(self._prediction, probs))

    __call__ = predict

    def probabilities(self, images: Any) -> NDArray[np.float32]:
        """Return a probability for each of `classes`: of shape (classes,) for one image, or (n, classes)."""
        if _is_one(images):
            first: NDArray[np.float32] = self._predictor.encode_pixels(self._crop(images)[None])[0]
            return first
        parts = [np.empty((0, len(self.classes)), np.float32)]
        for crops in grouped(in_parallel(self._crop, images), lambda _: 1, _AT_ONCE):
            parts.append(self._predictor.encode_pixels(torch.stack(crops)))
        return np.concatenate(parts)

    def _prediction(self, probs: NDArray[np.float32]) -> Prediction:
        order = np.argsort(-probs, stable=True)
        ranked = dict(zip((self.classes[index] for index in order.tolist()), probs[order].tolist(), strict=True))
        return Prediction(*next(iter(ranked.items())), ranked)

    def _crop(self, image: Any) -> Tensor:
        """Return an image at the model's size, as uint8 (3, h, w) on the host."""
        if isinstance(image, bytes):
            return self._crop_file(Entry("the given bytes", None, image))
        if isinstance(image, str | os.PathLike):
            return self._crop_file(Entry(fs.resolve(image), None))
        if not isinstance(image, Image.Image):
            image = Image.fromarray(_checked_array(image))
        require(image.width and image.height, "The image has no pixels.")
        try:
            return self._view.crop_one(decode.as_viewed(image, self._whites))
        except BadImage as error:
            raise NslabelsError(f"Can't classify the image: {error}.") from None

    def _crop_file(self, entry: Entry) -> Tensor:
        loader = Loader(EntryReader([entry], self._whites), self._view, torch.device("cpu"))
        batch = loader.load(np.arange(1))
        if batch.failures:
            raise NslabelsError(f"Can't classify {entry.path}: {batch.failures[0].reason}.")
        return batch.pixels[0]


class ProbabilityPredictor(Predictor):
    """A `Predictor` whose rows are the probabilities of all classes, in their own order."""

    def _reduce(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)


def load_classifier(store: Store, name: str | None) -> Classifier:
    """Return a model to use on new images. Only the default one needs the store to exist."""
    require(
        name is not None or store.exists,
        f"There is no store at {store.path} to take a model from. Name yours with --store, or a model's folder with "
        "--model.",
    )
    require(
        not (name or "").lower().endswith(".onnx"),
        "nslabels does not run ONNX files: onnxruntime does. Name the model that it was exported from.",
    )
    return models.load(store, name)


def _is_one(images: Any) -> bool:
    if isinstance(images, Tensor) or (isinstance(images, np.ndarray) and images.dtype.kind not in "OU"):
        return images.ndim != 4
    return isinstance(images, str | bytes) or not isinstance(images, Iterable)


def _checked_array(image: Any) -> NDArray[np.uint8]:
    """Return an array that Pillow takes. Other types and layouts could be read in several ways, so are refused."""
    require(
        hasattr(image, "shape"),
        f"An image must be a path, a file's bytes, a PIL image or an array, not {type(image).__name__}.",
    )
    array = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
    require(
        array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (1,), (3,), (4,)),
        f"An array must be uint8, from 0 to 255, with the shape (h, w), (h, w, 3) for RGB or (h, w, 4) for RGBA. "
        f"This one is {array.dtype} with the shape {array.shape}.",
    )
    return array[..., 0] if array.shape[2:] == (1,) else array
