"""A head on frozen features as a stored model: embedding what it needs, fitting it, and saving it as a plain model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nslabels.errors import counted, require
from nslabels.heads.fit import FittedHead, PoolLabels, ZeroShot, fit_head, labeled_sample, pool_sample
from nslabels.heads.linear import Head
from nslabels.limits import check_classes
from nslabels.store import Store, lineage, model_files, tables
from nslabels.store.features import FINAL, FeatureTable, tables_of
from nslabels.store.images import Images
from nslabels.store.manifests import open_manifest
from nslabels.store.records import Manifest, Model, key_of
from nslabels.store.tables import Ids
from nslabels.store.targets import Targets
from nslabels.vision import models
from nslabels.vision.backbone import Backbone
from nslabels.vision.labelling import Labeller
from nslabels.vision.models import Classifier
from nslabels.vision.text import names_have_meaning, zero_shot_head

Prompts = Mapping[str, str | None]  # each class, in order, with its description if it has one

_MAX_FROM_MANIFEST = 20_000  # images


@dataclass(frozen=True, kw_only=True)
class HeadJob:
    """What a head is to learn from. Every labelled image always counts."""

    backbones: Sequence[Backbone]  # all of them help to label the pool, and the best one carries the head
    prompts: Prompts | None = None  # default: the labelled images' classes, with no descriptions
    manifest: Manifest | None = None  # whose pseudo-labels to learn, instead of labelling the pool itself
    use_pool: bool = True
    layer: str | None = None  # of the first backbone, if the head must go there
    run: int | None = None

    def classes(self, images: Images) -> list[str]:
        if self.manifest:
            return images.store.classes(images.store.iteration(self.manifest.iteration).classes)
        return list(self.prompts or sorted(images.class_counts()))

    def key(self, images: Images) -> str:
        """Return a digest of all that the head depends on."""
        backbones = [backbone.key for backbone in self.backbones]
        manifest = self.manifest and self.manifest.digest
        return key_of(["head", backbones, self.prompts, manifest, self.use_pool, self.layer, self.run, images.version])


def train_head(labeller: Labeller, job: HeadJob, role: str, name: str | None = None) -> Model:
    """Fit and store a head, unless this job did so before it was stopped. Every rank must call this.

    The model is not yet promoted, and its name stays claimed until it is released.
    """
    store = labeller.store
    on_rank0 = labeller.ranks.run_on_rank0
    images = Images(store, on_rank0(lambda: Images(store).version))
    classes = job.classes(images)
    require(
        len(classes) > 1,
        f"A head needs labelled images of two classes or more, and the store has {len(classes)}. Add them with "
        "`nslabels add FOLDER --as labeled`, or name the classes with --classes.",
    )
    check_classes(len(classes), "The model")
    pool = on_rank0(lambda: _pool(images, job, len(classes)))
    wanted = np.concatenate([labeled_sample(images, classes)[0], pool])
    features = [labeller.features(backbone, wanted) for backbone in job.backbones]
    model = on_rank0(
        lambda: (
            model_files.saved_by_job(store, job.key(images))
            or _fit_and_save(labeller, job, images, features, pool, role, name)
        )
    )
    store.catalog.refresh()
    return model


def embedded_backbones(store: Store) -> list[Backbone]:
    """Return the backbones whose features the store has for most of its images.

    Models of the store's own are left out. They have learnt the labels, which would fool cross-validation.
    """
    count = Images(store).table.count_rows("split IN ('labeled', 'unlabeled')")
    return [
        Backbone(store, table.record)
        for table in tables_of(store)
        if table.head_layers and 2 * table.count >= count and table.backbone not in lineage.trained_here(store)
    ]


def new_record(
    store: Store, classifier: Classifier, origin: str, images_version: int, *, pretrained: bool = True
) -> Model:
    """Return the record of a model that is about to be stored. `origin` names the model that it was built from."""
    network: Any = classifier.network
    return Model(
        name="",
        architecture=network.pretrained_cfg["architecture"],
        origin=origin,
        pretrained=pretrained,
        parent=origin if pretrained and store.catalog.find(Model, origin) else None,
        classes=store.keep_classes(classifier.classes),
        parameters=models.count_parameters(network),
        digest=classifier.digest,
        files={},
        manifests=[],
        images_version=images_version,
        recipe={},
        promoted=False,
        val_accuracy=None,
        seconds=0,
    )


def zero_shot_classifier(
    store: Store, table: FeatureTable, prompts: Prompts, ids: Ids, labeller: Labeller
) -> ZeroShot | None:
    """Return the zero-shot head for the class names, if they mean something and this backbone has a text tower."""
    if not names_have_meaning([description or name for name, description in prompts.items()]):
        return None
    if models.resolve(store, table.backbone).open_clip is None:
        return None
    sample = table.take(ids[table.has(ids)][-1000:], FINAL)  # whose typical length sets the head's temperature
    return ZeroShot(table, Head(*zero_shot_head(store, table.backbone, prompts, sample, labeller.reporter)))


def _pool(images: Images, job: HeadJob, classes: int) -> Ids:
    if job.manifest:
        ids = tables.ids(open_manifest(images.store, job.manifest))
        return np.random.default_rng(0).permutation(ids)[:_MAX_FROM_MANIFEST]
    return pool_sample(images, classes) if job.use_pool else np.empty(0, np.int64)


def _read_manifest(store: Store, manifest: Manifest, ids: Ids) -> PoolLabels:
    rows = tables.ById(open_manifest(store, manifest)).take(ids, ["repeats", "weight"])
    weights = rows["repeats"].to_numpy() * rows["weight"].to_numpy()
    return PoolLabels(Targets(store, manifest, smoothing=0)(ids), weights=weights)


def _fit_and_save(
    labeller: Labeller,
    job: HeadJob,
    images: Images,
    features: list[FeatureTable],
    pool: Ids,
    role: str,
    name: str | None,
) -> Model:
    store = images.store
    started = time.perf_counter()
    classes = job.classes(images)
    ids = np.concatenate([labeled_sample(images, classes)[0], pool])
    zero_shot = None
    pseudo_labels = None
    if job.manifest:
        pseudo_labels = partial(_read_manifest, store, job.manifest)
    elif len(pool):
        prompts = job.prompts or dict.fromkeys(classes)
        zero_shot = next(
            filter(None, (zero_shot_classifier(store, table, prompts, ids, labeller) for table in features)), None
        )
    head_layers = [(features[0], job.layer)] if job.layer else []
    fitted = fit_head(
        images, features, classes, pool, zero_shot=zero_shot, pseudo_labels=pseudo_labels, head_layers=head_layers
    )

    backbone = job.backbones[features.index(fitted.features)]
    classifier = backbone.with_head(fitted.layer, fitted.head.weight, fitted.head.bias, classes)
    record = replace(
        new_record(store, classifier, backbone.name, images.pin()),
        manifests=[job.manifest.number] if job.manifest else [],
        recipe={
            "frozen": True,
            "img_size": backbone.record.img_size,
            "backbones": [each.name for each in job.backbones],
            "class_names": zero_shot is not None,
            "labeled_images": fitted.labeled,
            "pool_images": fitted.pool,
            "pool_sample": 0 if job.manifest else len(pool),
            "smoothed": fitted.smoothed,
            "cv_accuracy": fitted.accuracy,
        },
        seconds=time.perf_counter() - started,
        run=job.run,
        job=job.key(images),
        features=backbone.key,
        layer=fitted.layer,
    )
    labeller.reporter.note(_describe(fitted, backbone, names=zero_shot is not None))
    return model_files.save(store, record, models.model_files(classifier), name, role)


def _describe(fitted: FittedHead, backbone: Backbone, *, names: bool) -> str:
    sources = [counted(fitted.labeled, "labelled image")] if fitted.labeled else []
    sources += ["the class names"] if names else []
    sources += [counted(fitted.pool, "pool image")] if fitted.pool else []
    accuracy = "" if fitted.accuracy is None else f" Cross-validation puts its accuracy at about {fitted.accuracy:.0%}."
    return (
        f"Fitted a head on the frozen features of {backbone.name} (layer {fitted.layer}, "
        f"{backbone.record.img_size} px), from {' and '.join(sources)}.{accuracy}"
    )
