"""Writing an iteration from any source of labels: reused where it may be, resumed, and shared between ranks."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch

from nslabels.errors import require
from nslabels.options.shared import TOP_K
from nslabels.progress import Reporter
from nslabels.selection.distance import Distances
from nslabels.store import Store, labels, lineage
from nslabels.store.features import FINAL, Features, FeatureTable
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import LabelWriter, plan_iteration
from nslabels.store.records import Iteration, Model
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.backbone import Backbone, BackboneUnavailable
from nslabels.vision.cache import ImageCaches, store_crops
from nslabels.vision.distributed import Ranks
from nslabels.vision.embed import ensure_features
from nslabels.vision.image_job import ImageJob
from nslabels.vision.label_sources import (
    Batches,
    FunctionSource,
    LabelSource,
    LinearHead,
    NetworkSource,
    Teacher,
)
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor
from nslabels.vision.preprocessing import Preprocessing

NO_POOL = "The store has no pool to label. Add one with `nslabels add FOLDER`."
# An unfinished iteration is resumed by a job that agrees with it in these.
_SAME_JOB = ("teacher_digest", "classes", "precision", "top_k", "embeddings", "distances", "features", "removed")


@dataclass(frozen=True)
class Labelled:
    iteration: Iteration
    resumed: int = 0  # images that an earlier attempt had labelled
    failed: int = 0


@dataclass(frozen=True, kw_only=True)
class Labeller:
    """Has teachers label the pool and the val split. Every rank must make the same calls.

    The methods' shared arguments are `distances`, the features in which to measure each image's `distance`, and
    `newest`, with which only the store's last iteration may be reused.
    """

    store: Store
    device: torch.device
    precision: str
    ranks: Ranks
    reporter: Reporter
    top_k: int = TOP_K
    batch_size: int | None = None
    compile: bool | None = None
    caches: ImageCaches | None = None
    keep_crops: bool = False
    exact: bool = False  # features that were cached in half precision will not do
    extend: Iteration | None = None  # label only the images that this lacks, into it
    # The same teacher's iteration is reused if it comes after this number, or if no image has changed since it.
    reuse_after: int | None = None

    def with_model(
        self,
        classifier: Classifier,
        *,
        distances: FeatureTable | None = None,
        own_features: bool = False,
        snapshot: int | None = None,
        newest: bool = False,
    ) -> Labelled:
        """Label with a classifier. With `own_features` its features are cached too, and give the distances.

        `snapshot` is the first manifest of a student that is still in training.
        """
        model = lineage.stored_model(self.store, classifier.digest)
        if model and model.features and snapshot is None:
            return self.with_stored_head(model, distances=distances, own_features=own_features, newest=newest)
        teacher = Teacher.of(classifier)
        if reused := self._reusable(teacher, bool(distances or own_features), newest):
            return reused
        self._keep_crops(classifier.preprocessing)
        if own_features:
            backbone = Backbone.of(self.store, classifier.name, classifier.network, classifier.preprocessing)
            own = self.features(backbone, caches=self.caches)  # which hold the images at this classifier's size
            distances = distances or own
            if FINAL in own.head_layers and self._precise_enough(own.record):
                probabilities = LinearHead.of(classifier).on(own)
                return self.write(FunctionSource(teacher, probabilities, [own]), distances, snapshot)
        return self.write(self._network(classifier), distances, snapshot)

    def with_stored_head(
        self, model: Model, *, distances: FeatureTable | None = None, own_features: bool = False, newest: bool = False
    ) -> Labelled:
        """Label with a stored head on frozen features. Only images without cached features go through a network."""
        backbone = Backbone(self.store, self.store.catalog.get(Features, model.features))
        head = LinearHead.of_stored(self.store, model)
        teacher = Teacher(
            name=model.name,
            classes=head.classes,
            digest=model.digest,
            parameters=model.parameters,
            preprocessing=backbone.record.preprocessing,
        )
        if reused := self._reusable(teacher, bool(distances or own_features), newest):
            return reused
        self._keep_crops(backbone.preprocessing)
        if own_features:
            distances = distances or self.features(backbone)
        if self._precise_enough(backbone.record):
            try:
                table = self.features(backbone, self.ranks.run_on_rank0(lambda: self._images().ids(TO_LABEL)))
                return self.write(FunctionSource(teacher, head.on(table), [table]), distances)
            except BackboneUnavailable as error:
                self.reporter.note(f"Running {model.name} itself, as its backbone can't embed new images. {error}")
        return self.write(self._network(models.load(self.store, model.name)), distances)

    def features(
        self, backbone: Backbone, ids: Ids | None = None, *, caches: ImageCaches | None = None
    ) -> FeatureTable:
        """Return a backbone's features, after making those that `ids` lack: by default the images of every split."""
        return ensure_features(
            self.store,
            backbone,
            self.device,
            self.precision,
            self.ranks,
            self.reporter,
            ids,
            batch_size=self.batch_size,
            compile=self.compile,
            caches=caches,
        )

    def write(self, source: LabelSource, features: FeatureTable | None = None, snapshot: int | None = None) -> Labelled:
        """Write a source's labels as a new iteration, or into an unfinished one of the same job, or into `extend`."""
        store, ranks = self.store, self.ranks
        images = Images(store, ranks.run_on_rank0(lambda: self._images().version))
        store.catalog.refresh()
        wanted = images.ids(TO_LABEL)
        ids = source.available(wanted)
        # Whether to compile depends on how much is left, and the precision on what `prepare` finds.
        likely = self._iteration(images, source.teacher, features, snapshot)
        source.prepare(images, ids, max(0, len(ids) - labels.count_written(store, likely)))
        teacher = source.teacher

        def begin() -> Iteration:
            iteration = self._iteration(images, teacher, features, snapshot)
            return iteration if ranks.alone else labels.claim(store, iteration, teacher.classes)

        iteration = ranks.run_on_rank0(begin)
        store.catalog.refresh()
        distances = None
        if features and iteration.distances:
            distances = Distances(Images(store, iteration.images_version), features)
            iteration = replace(iteration, usual_distance=distances.usual())
        writer = LabelWriter(store, iteration, teacher.classes)
        remaining = np.setdiff1d(ids, writer.done, assume_unique=True) if len(writer.done) else ids
        done = len(ids) - len(remaining)
        if done and not iteration.complete:
            self.reporter.note(f"Resuming iteration {iteration.number} after {done:,} of {len(ids):,} images.")

        def label(some: Ids) -> Batches:
            with closing(source.label(some, iteration.top_k)) as batches:
                for rows, failures in batches:
                    yield replace(rows, distance=distances.of(rows.ids)) if distances else rows, failures

        job = ImageJob("Labelling", store, label, writer, ranks, self.reporter)
        failed = len(job.run(remaining, source.edges(remaining), done)) + len(wanted) - len(ids)
        finished = ranks.run_on_rank0(writer.finish)
        store.catalog.refresh()
        return Labelled(finished, resumed=len(writer.done), failed=failed)

    def _images(self) -> Images:
        self.store.catalog.refresh()
        images = Images(self.store)
        require(images.has(TO_LABEL), NO_POOL)
        return images

    def _network(self, classifier: Classifier) -> NetworkSource:
        predictor = Predictor(
            classifier,
            self.device,
            self.precision,
            self.reporter,
            batch_size=self.batch_size,
            compile=self.compile,
            caches=self.caches,
        )
        return NetworkSource(predictor)

    def _keep_crops(self, preprocessing: Preprocessing) -> None:
        if self.keep_crops:
            self.ranks.run_on_rank0(lambda: store_crops(self._images(), preprocessing, self.reporter))

    def _precise_enough(self, record: Features) -> bool:
        return not self.exact or record.precision in ("", "fp32")

    def _wrote(self, teacher: Teacher, iteration: Iteration) -> bool:
        return iteration.teacher_digest == teacher.digest and self.store.classes(iteration.classes) == teacher.classes

    def _iteration(
        self, images: Images, teacher: Teacher, features: FeatureTable | None, snapshot: int | None
    ) -> Iteration:
        """Return the record of the iteration to write into. A new one has no number yet."""
        if self.extend:
            require(
                self._wrote(teacher, self.extend),
                "Classes have been merged or dropped since the newest iteration. Leave out --extend.",
            )
            return self.extend
        planned = plan_iteration(
            images,
            teacher.classes,
            teacher=teacher.name,
            teacher_digest=teacher.digest,
            teacher_parameters=teacher.parameters,
            preprocessing=teacher.preprocessing,
            precision=teacher.precision,
            runtime=teacher.runtime,
            features=features.key if features else "",
            distances=features is not None and bool(features.has(images.labeled()["id"].to_numpy()).any()),
            top_k=min(self.top_k, len(teacher.classes)),
            snapshot=snapshot,
        )
        last = next(reversed(self.store.catalog.all(Iteration)), None)
        if last and not last.complete and all(getattr(last, name) == getattr(planned, name) for name in _SAME_JOB):
            return last
        return planned

    def _reusable(self, teacher: Teacher, distances: bool, newest: bool) -> Labelled | None:
        """Return a complete iteration that has what this teacher would write, if one may be reused."""
        after = self.reuse_after
        if after is None:
            return None

        def find() -> Labelled | None:
            images = self._images()
            needs_distances = distances and bool(images.class_counts())
            top_k = min(self.top_k, len(teacher.classes))
            complete = self.store.complete_iterations()
            for each in reversed(complete[-1:] if newest else complete):
                current = each.number > after or each.images_version == images.version
                enough = each.top_k >= top_k and (each.distances or not needs_distances)
                if current and enough and self._wrote(teacher, each):
                    return Labelled(each, resumed=each.images)
            return None

        found = self.ranks.run_on_rank0(find)
        self.store.catalog.refresh()
        return found
