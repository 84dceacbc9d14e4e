"""A classifier on the inference pipeline: its logits become soft labels before they leave the device."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nslabels.progress import Reporter
from nslabels.store.failures import Failure
from nslabels.store.labels import SoftLabels
from nslabels.store.reader import Reader
from nslabels.store.tables import Ids
from nslabels.vision.cache import ImageCaches
from nslabels.vision.encoder import Encoded, Encoder
from nslabels.vision.models import Classifier


@dataclass(frozen=True)
class Prediction:
    """One batch's labels, and the images of it that could not be used."""

    labels: SoftLabels
    failures: list[Failure]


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
        caches: ImageCaches | None = None,
    ) -> None:
        self.classifier = classifier
        self._top_k = 1
        super().__init__(
            classifier.network,
            classifier.preprocessing,
            device,
            precision,
            reporter,
            name=classifier.name,
            batch_size=batch_size,
            compile=compile,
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
        """Return the columns: margin, entropy, the `top_k` probabilities, and their classes' ids."""
        probs = outputs.softmax(1)
        top = probs.topk(max(self._top_k, 2))
        margin = top.values[:, 0] - top.values[:, 1]
        entropy = torch.special.entr(probs).sum(1)
        return torch.column_stack([margin, entropy, top.values[:, : self._top_k], top.indices[:, : self._top_k]])

    def _comparable(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def _prediction(self, batch: Encoded) -> Prediction:
        margin, entropy, top_probs, top_ids = np.hsplit(batch.rows, [1, 2, 2 + self._top_k])
        labels = SoftLabels(batch.ids, top_ids.astype(np.int32), top_probs, margin[:, 0], entropy[:, 0])
        return Prediction(labels, batch.failures)


def _head_modules(network: Any) -> list[nn.Module]:
    """Return a timm network's classifier: a distilled one has two."""
    head = network.get_classifier()
    return [part for part in (head if isinstance(head, tuple) else [head]) if part]
