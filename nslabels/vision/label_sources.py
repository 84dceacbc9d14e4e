"""What can give an iteration its soft labels: a network, or any function from image ids to probabilities."""

import json
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import nn

from nslabels.errors import require
from nslabels.store import Store, model_files
from nslabels.store.failures import Failure
from nslabels.store.features import FINAL, FeatureTable
from nslabels.store.images import Images
from nslabels.store.labels import SoftLabels
from nslabels.store.reader import ImageReader
from nslabels.store.records import ClassList, Model
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor

Batches = Generator[tuple[SoftLabels, list[Failure]], None, None]
Probabilities = Callable[[Ids], NDArray[Any]]  # from n ids to (n, classes)

_FUNCTION_BATCH = 8192  # images


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """What an iteration records of whatever labelled it. The same digest and classes mean the same labels."""

    name: str
    classes: list[str]
    digest: str
    parameters: int = 0
    preprocessing: dict[str, Any] = field(default_factory=dict)
    precision: str = ""
    runtime: str = ""  # what ran its network, if any did

    @classmethod
    def of(cls, classifier: Classifier) -> "Teacher":
        return cls(
            name=classifier.name,
            classes=classifier.classes,
            digest=classifier.digest,
            parameters=models.count_parameters(classifier.network),
            preprocessing=asdict(classifier.preprocessing),
        )


class LabelSource(Protocol):
    @property
    def teacher(self) -> Teacher:
        """Its precision and runtime are settled only by `prepare`."""

    def available(self, ids: Ids) -> Ids:
        """Return those of `ids` that are worth asking for."""

    def prepare(self, images: Images, ids: Ids, count: int) -> None:
        """Get ready for a job over `ids`, of which `count` are still to do."""

    def edges(self, ids: Ids) -> Ids:
        """Return where in `ids` each batch starts and the last one ends."""

    def label(self, ids: Ids, top_k: int) -> Batches:
        """Yield the labels of `ids`, which are sorted, batch by batch. Each id ends in a label or a failure."""


class NetworkSource:
    """Labels images by running a classifier on their pixels."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def teacher(self) -> Teacher:
        predictor = self._predictor
        return replace(Teacher.of(predictor.classifier), precision=predictor.precision, runtime=predictor.runtime)

    def available(self, ids: Ids) -> Ids:
        return ids

    def prepare(self, images: Images, ids: Ids, count: int) -> None:
        self._files = ImageReader(images)
        self._predictor.prepare(self._files, ids, count)

    def edges(self, ids: Ids) -> Ids:
        return self._predictor.edges(ids)

    def label(self, ids: Ids, top_k: int) -> Batches:
        with closing(self._predictor.predict(self._files, ids, top_k)) as predictions:
            yield from ((prediction.labels, prediction.failures) for prediction in predictions)


class FunctionSource:
    """Labels images by a function of their ids. It is asked only for images that all of `features` have."""

    def __init__(self, teacher: Teacher, probabilities: Probabilities, features: Sequence[FeatureTable]) -> None:
        precision = teacher.precision or next((table.record.precision for table in features), "")
        self.teacher = replace(teacher, precision=precision)
        self._probabilities = probabilities
        self._features = features

    def available(self, ids: Ids) -> Ids:
        for table in self._features:
            ids = ids[table.has(ids)]
        return ids

    def prepare(self, images: Images, ids: Ids, count: int) -> None:
        pass

    def edges(self, ids: Ids) -> Ids:
        return np.append(np.arange(0, len(ids), _FUNCTION_BATCH), len(ids))

    def label(self, ids: Ids, top_k: int) -> Batches:
        for start in range(0, len(ids), _FUNCTION_BATCH):
            some = ids[start : start + _FUNCTION_BATCH]
            probs = torch.from_numpy(np.array(self._probabilities(some), np.float32))
            assert probs.shape == (len(some), len(self.teacher.classes))
            require(
                probs.isfinite().all(),
                f"{self.teacher.name} gives NaN or infinite outputs. Its weights are damaged: use another model.",
            )
            top = probs.topk(max(top_k, 2))
            top_ids = top.indices.int().numpy()
            top_probs = top.values.numpy()
            margin = top_probs[:, 0] - top_probs[:, 1]
            entropy = torch.special.entr(probs).sum(1).numpy()
            yield SoftLabels(some, top_ids[:, :top_k], top_probs[:, :top_k], margin, entropy), []


@dataclass(frozen=True)
class LinearHead:
    """A classifier's last layer, which needs no more than the cached features of the layer before it."""

    layer: str
    classes: list[str]
    module: nn.Module

    @classmethod
    def of(cls, classifier: Classifier, layer: str = FINAL) -> "LinearHead":
        """Return the head of a network that ends at `layer`, which is among its backbone's `head_layers`."""
        network: Any = classifier.network
        return cls(layer, classifier.classes, network.get_classifier())

    @classmethod
    def of_stored(cls, store: Store, model: Model) -> "LinearHead":
        """Read the head of a stored model on frozen features. Its network is built only if classes were merged."""
        saved = store.catalog.get(ClassList, model.classes).names
        classes = [name for name in map(store.class_changes.current, saved) if name is not None]
        if len(set(classes)) < len(saved):
            return cls.of(models.load(store, model.name), model.layer)
        folder = model_files.fetch(store, model)
        name = json.loads((folder / "config.json").read_text())["pretrained_cfg"]["classifier"]
        with safe_open(folder / "model.safetensors", "pt") as weights:
            state = {
                "weight": weights.get_tensor(f"{name}.weight").flatten(1),
                "bias": weights.get_tensor(f"{name}.bias"),
            }
        linear = nn.Linear(state["weight"].shape[1], len(classes), device="meta")
        linear.load_state_dict(state, assign=True)
        return cls(model.layer, classes, linear)

    def on(self, features: FeatureTable) -> Probabilities:
        convolves = any(isinstance(module, nn.Conv2d) for module in self.module.modules())

        @torch.no_grad()
        def probabilities(ids: Ids) -> NDArray[Any]:
            values = torch.from_numpy(features.take(ids, self.layer))
            logits: torch.Tensor = self.module(values[:, :, None, None] if convolves else values)
            return logits.flatten(1).softmax(1).numpy()

        return probabilities
