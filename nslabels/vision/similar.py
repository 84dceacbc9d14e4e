"""The parts of `similar` that run a network: embedding the store's new images, and a file from outside it."""

import numpy as np
import torch

from nslabels.errors import NslabelsError, require
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.store.features import FINAL, FeatureTable, Matrix
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader, PathReader
from nslabels.store.records import Iteration
from nslabels.vision import models
from nslabels.vision.backbone import Backbone, BackboneUnavailable, load_backbone
from nslabels.vision.device import pick_device, pick_precision
from nslabels.vision.distributed import SINGLE_RANK
from nslabels.vision.embed import ensure_features
from nslabels.vision.encoder import Encoder


def features_to_search(store: Store, table: FeatureTable | None, model: str | None, reporter: Reporter) -> FeatureTable:
    """Return `table` with the images that it lacks, where they can be added, or else the features of `model`."""
    device = pick_device(None)
    precision = pick_precision("auto", device)
    if table is None:
        require(store.writable, "The store is read-only and has no features. Run `nslabels embed` where it is not.")
        try:
            backbone = load_backbone(store, model, device)
        except NslabelsError as error:
            raise NslabelsError(f"{error} `nslabels infer --embeddings` gives the teacher's own features.") from error
        return ensure_features(store, backbone, device, precision, SINGLE_RANK, reporter)
    reason = "The store is read-only."
    if store.writable:
        try:
            return ensure_features(store, Backbone(store, table.record), device, precision, SINGLE_RANK, reporter)
        except BackboneUnavailable as error:
            reason = str(error)
    reporter.note(f"Some images have no features, and are not searched. {reason}")
    return table


def features_of_file(images: Images, source: FeatureTable | Iteration, image: int | str) -> Matrix:
    """Return the `final` features of an image, by its id or its path, from the network that made those of `source`."""
    store = images.store
    if isinstance(source, FeatureTable):
        backbone = Backbone(store, source.record)
    else:
        teacher = models.load(store, source.teacher)
        require(
            teacher.digest == source.teacher_digest,
            f"{teacher.name} no longer has the weights of iteration {source.number}. Run `nslabels embed`.",
        )
        backbone = Backbone.of(store, teacher.name, teacher.network, teacher.preprocessing)
    cpu = torch.device("cpu")
    encoder = Encoder(backbone.extractor(), backbone.preprocessing, cpu, "fp32", Reporter(), name=backbone.name)
    files, ids = (ImageReader(images), [image]) if isinstance(image, int) else (PathReader([image]), [0])
    (batch,) = encoder.encode(files, np.array(ids))
    for failure in batch.failures:
        raise NslabelsError(f"Can't use {failure.path}: {failure.reason}.")
    return batch.rows[0, : backbone.record.layers[FINAL]]
