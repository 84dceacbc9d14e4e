"""A classifier on the inference pipeline: its logits become soft labels before they leave the device."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.labels import SoftLabels
from nslabels.store.reader import Reader
from nslabels.store.tables import Ids
from nslabels.vision.backend import WithFeatures
from nslabels.vision.cache import ImageCaches
from nslabels.vision.encoder import Encoded, Encoder
from nslabels.vision.models import Classifier


@dataclass(frozen=True)
class Prediction:
    """One batch. The tensors have a unit vector for each label, and no columns unless they were asked for."""

    labels: SoftLabels
    failures: list[Failure]
    features: Tensor
    middle: Tensor
    patterns: Tensor  # a grey thumbnail less its mean: the product of two is their correlation


class Predictor(Encoder):
    """An `Encoder` of a classifier, whose rows are each image's margin, entropy and likeliest classes."""

    def __init__(
        self,
        classifier: Classifier,
        device: torch.device,
        precision: str,
        reporter: Reporter,
        *,
        batch_size: int | None = None,
        compile: bool | None = None,
        features: bool = False,
        caches: ImageCaches | None = None,
    ) -> None:
        self.classifier = classifier
        self.features = features
        self._top_k = 1
        network = WithFeatures(classifier.network) if features else classifier.network
        self._width = WithFeatures(classifier.network).width if features else 0
        if classifier.columns is not None:
            network = nn.Sequential(network, _Columns(classifier.columns))
        super().__init__(
            network,
            classifier.preprocessing,
            device,
            precision,
            reporter,
            name=classifier.name,
            batch_size=batch_size,
            compile=compile,
            thumbnails=features,
            caches=caches,
            head=_head_modules(classifier.network),
        )

    def predict(self, files: Reader, ids: Ids, top_k: int) -> Generator[Prediction, None, None]:
        """Yield labels for `ids`, which are sorted, batch by batch. Each id ends in a label or a failure."""
        self._top_k = top_k
        with closing(self.encode(files, ids)) as batches:
            yield from map(self._prediction, batches)

    def classify(self, pixels: Tensor) -> NDArray[np.int64]:
        """Return the top class of images that are already at the model's size, on the 0 to 255 scale."""
        return self.encode_pixels(pixels)[:, 2 + self._top_k].astype(np.int64)

    def _reduce(self, outputs: Tensor) -> Tensor:
        """Return the columns: margin, entropy, `top_k` probabilities, their class ids, and any features."""
        classes = len(self.classifier.classes)
        probs = outputs[:, :classes].softmax(1)
        top = probs.topk(max(self._top_k, 2))
        margin = top.values[:, 0] - top.values[:, 1]
        entropy = torch.special.entr(probs).sum(1)
        likeliest = top.values[:, : self._top_k], top.indices[:, : self._top_k]
        return torch.column_stack([margin, entropy, *likeliest, outputs[:, classes:]])

    def _prediction(self, batch: Encoded) -> Prediction:
        widths = [1, 1, self._top_k, self._top_k, self._width]
        margin, entropy, top_probs, top_ids, features, middle = np.hsplit(batch.rows, np.cumsum(widths))
        labels = SoftLabels(batch.ids, top_ids.astype(np.int32), top_probs, margin[:, 0], entropy[:, 0])
        vectors = (functional.normalize(torch.from_numpy(each)) for each in (features, middle))
        return Prediction(labels, batch.failures, *vectors, torch.from_numpy(batch.thumbnails))


class _Columns(nn.Module):
    """Keeps the logits of the classes that are named."""

    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns))

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.columns]


def _head_modules(network: Any) -> list[nn.Module]:
    """Return a timm network's classifier: a distilled one has two."""
    head = network.get_classifier()
    return [part for part in (head if isinstance(head, tuple) else [head]) if part]
