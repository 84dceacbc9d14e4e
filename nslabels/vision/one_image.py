"""A teacher's features for an image that is not in the store."""

import numpy as np
import torch

from nslabels import pixels
from nslabels.errors import NslabelsError, require
from nslabels.pixels.unusable import Unusable
from nslabels.store import Store
from nslabels.store.files import read_file
from nslabels.store.records import Iteration
from nslabels.vision import models
from nslabels.vision.preprocessing import Normalize
from nslabels.vision.serving import WithFeatures


@torch.no_grad()
def features_of(store: Store, iteration: Iteration, path: str) -> np.ndarray:
    try:
        image = pixels.decode(read_file(path), {})
    except Unusable as error:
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
