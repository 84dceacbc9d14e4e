"""What `infer --embeddings` makes of the teacher's features: distances, near-copies and a searchable table."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from nslabels.errors import NslabelsError, require
from nslabels.io import decode
from nslabels.limits import BadImage
from nslabels.progress import Reporter
from nslabels.store import Store, embeddings
from nslabels.store.images import TRAINABLE, Images
from nslabels.store.labels import COMMIT_BYTES, SoftLabels
from nslabels.store.reader import ImageReader, read_file
from nslabels.store.records import Iteration
from nslabels.store.revision import edit
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.backend import WithFeatures
from nslabels.vision.predictor import Prediction, Predictor
from nslabels.vision.preprocessing import Normalize

# A near-copy is among a held-out image's neighbours by features, and has its very pattern of light and dark.
# Features alone would take any two patches of sea for copies.
_NEIGHBOURS = 8
_SAME_PATTERN = 0.98  # correlation
_SHRINKAGE = 0.03  # a few labelled images leave most directions with no spread at all
_FOLDS, _MIN_FOR_USUAL = 10, 40
_MAX_LABELED = 10_000  # to measure from, where their features are not to be kept


class Distance:
    """The Mahalanobis distance to the nearest labelled image, for each dimension.

    It counts most the directions in which the labelled images do not vary, which is where foreign ones differ.
    """

    def __init__(self, labeled: Tensor) -> None:
        centred = (labeled - labeled.mean(0)).cpu().double()
        spread, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
        scale = ((spread + _SHRINKAGE * spread.mean() + 1e-12) * len(spread)).sqrt()
        self._centre, self._whiten = labeled.mean(0), (directions / scale).float().to(labeled.device)
        self._labeled = (labeled - self._centre) @ self._whiten

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cdist((features - self._centre) @ self._whiten, self._labeled).amin(1)


def usual_distance(labeled: Tensor) -> float | None:
    """The distance within which 95% of the labelled images are of the others, taken in turn as if new."""
    if len(labeled) < _MIN_FOR_USUAL:
        return None
    fold = torch.arange(len(labeled), device=labeled.device) % _FOLDS
    distances = [Distance(labeled[fold != each])(labeled[fold == each]) for each in range(_FOLDS)]
    return torch.cat(distances).quantile(0.95).item()


class Embedder:
    """Compares each labelled batch with the labelled and held-out images, whose features it holds.

    The features go into the store only if it is to `keep` them.
    """

    def __init__(self, images: Images, predictor: Predictor, reporter: Reporter, *, keep: bool) -> None:
        self._store, self._keeping = images.store, keep
        self._ids: list[Ids] = []
        self._vectors: list[np.ndarray] = []
        self._bytes = 0
        self._twins: dict[int, int] = {}
        self.near_copies = 0
        ids = images.ids(TRAINABLE)
        ids = ids if keep else ids[:: len(ids) // _MAX_LABELED + 1]
        middles = [p.middle for p in self._describe(images, predictor, ids, "labelled", reporter)]
        self._distance = Distance(torch.cat(middles)) if middles else None
        self.usual_distance = usual_distance(torch.cat(middles)) if middles else None
        ids = images.ids("split IN ('val', 'test')")
        if held_out := self._describe(images, predictor, ids, "held-out", reporter):
            self._held_features = torch.cat([p.features for p in held_out])
            self._held_patterns = torch.cat([p.patterns for p in held_out])
        self._held_ids = np.concatenate([np.empty(0, np.int64), *(p.labels.ids for p in held_out)])

    @property
    def due(self) -> bool:
        return self._bytes > COMMIT_BYTES

    def take(self, prediction: Prediction) -> SoftLabels:
        """Keep a batch's features, and return its labels with their distances to the labelled set."""
        labels, features = prediction.labels, prediction.features
        self._keep(prediction)
        if len(self._held_ids):
            nearest = (features @ self._held_features.T).topk(min(_NEIGHBOURS, len(self._held_ids))).indices
            match, which = (self._held_patterns[nearest] * prediction.patterns[:, None]).sum(2).max(1)
            twins = self._held_ids[nearest.gather(1, which[:, None])[:, 0].cpu().numpy()]
            same = (match >= _SAME_PATTERN).cpu().numpy() & ~np.isin(labels.ids, self._held_ids)
            self._twins.update(zip(labels.ids[same].tolist(), twins[same].tolist(), strict=True))
        return replace(labels, distance=self._distance(prediction.middle).cpu().numpy()) if self._distance else labels

    def commit(self, iteration: Iteration) -> None:
        """Call before the labels are committed, so that no labelled near-copy is ever selectable."""
        if self._ids:
            embeddings.append(self._store, iteration, np.concatenate(self._ids), np.concatenate(self._vectors))
        if self._twins:
            images, ids = Images(self._store), np.array(list(self._twins))
            new = images.by_id.take(ids, ["selectable"])["selectable"].to_numpy()
            if new.any():
                edit(images, ids[new], near_copy_of=pa.array(self._twins.values()).filter(new))
            self.near_copies += int(new.sum())
        self._ids, self._vectors, self._bytes, self._twins = [], [], 0, {}

    def _keep(self, prediction: Prediction) -> None:
        if not self._keeping:
            return
        self._ids.append(prediction.labels.ids)
        self._vectors.append(prediction.features.cpu().numpy())
        self._bytes += self._vectors[-1].nbytes

    def _describe(
        self, images: Images, predictor: Predictor, ids: Ids, word: str, reporter: Reporter
    ) -> list[Prediction]:
        found, done = [], 0
        for prediction in predictor.predict(ImageReader(images), ids, top_k=1):
            found += [prediction] if len(prediction.labels.ids) else []
            self._keep(prediction)
            done += len(prediction.labels.ids) + len(prediction.failures)
            reporter.advance(f"Embedding {word} images", done, len(ids))
        return found


@torch.no_grad()
def features_of(store: Store, iteration: Iteration, path: str) -> np.ndarray:
    try:
        image = decode.decode(read_file(path), {})
    except BadImage as error:
        raise NslabelsError(f"Can't use {path}: {error}.") from None
    teacher = models.load(store, iteration.teacher)
    require(
        teacher.digest == iteration.teacher_digest,
        f"{teacher.name} no longer has the weights of iteration {iteration.number}. Run `infer --embeddings` again.",
    )
    view = teacher.preprocessing
    batch = view.crop_one(image)[None]
    network = WithFeatures(teacher.network)
    features: np.ndarray = network(Normalize(view)(batch))[0, len(teacher.classes) :][: network.width].numpy()
    return features
