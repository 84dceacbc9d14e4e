"""Writing a classifier's labels as an iteration: resumed, and shared between ranks."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from nslabels.errors import require
from nslabels.options.shared import TOP_K
from nslabels.progress import Reporter
from nslabels.signals import DeferredSignals
from nslabels.store import Store, failures, labels
from nslabels.store.embeddings import build_index
from nslabels.store.failures import Failure
from nslabels.store.images import TO_LABEL, Images
from nslabels.store.labels import LabelWriter, plan_iteration
from nslabels.store.reader import ImageReader
from nslabels.store.records import Iteration
from nslabels.store.tables import Ids
from nslabels.vision import models
from nslabels.vision.cache import keep_crops
from nslabels.vision.distributed import Ranks
from nslabels.vision.embeddings import Embedder
from nslabels.vision.predictor import Predictor

_FIRST_WAVE = 8  # batches for each rank
_MAX_GROWTH = 32
_MAX_IN_WAVE = 500_000  # images for each rank


class LabellingJob:
    """One teacher's pass over the pool and val: a new iteration, an unfinished one of the same job, or `extended`."""

    def __init__(
        self,
        store: Store,
        predictor: Predictor,
        ranks: Ranks,
        reporter: Reporter,
        *,
        top_k: int = TOP_K,
        extended: Iteration | None = None,
        embeddings: bool = False,
        snapshot: int | None = None,
    ) -> None:
        self._store, self._predictor, self._ranks, self._reporter = store, predictor, ranks, reporter
        teacher = predictor.classifier

        def begin() -> tuple[int, Iteration]:
            store.catalog.refresh()
            images = Images(store)
            require(images.has(TO_LABEL), "The store has no pool to label. Add one with `nslabels add FOLDER`.")
            planned = plan_iteration(
                images,
                teacher.classes,
                teacher=teacher.name,
                teacher_digest=teacher.digest,
                teacher_parameters=models.count_parameters(teacher.network),
                preprocessing=asdict(teacher.preprocessing),
                precision=predictor.precision,
                embeddings=embeddings,
                distances=predictor.features and bool(images.class_counts()),
                top_k=min(top_k, len(teacher.classes)),
                snapshot=snapshot,
            )
            iteration = extended or _unfinished(store, planned) or planned
            return images.table.version, iteration if ranks.alone else labels.claim(store, iteration, teacher.classes)

        version, iteration = ranks.run_on_rank0(begin)
        if not ranks.is_rank0:
            store.catalog.refresh()
        self._images, self._writer = Images(store, version), LabelWriter(store, iteration, teacher.classes)
        ids, done = self._images.ids(TO_LABEL), self._writer.done
        self._remaining = np.setdiff1d(ids, done, assume_unique=True) if len(done) else ids
        self._total, self._done = len(ids), len(ids) - len(self._remaining)
        self.resumed = len(done)
        self.failed: list[Failure] = []

    def run(self, *, crops: bool = False) -> Iteration:
        """With `crops`, first store each image at the teacher's size."""
        writer, reporter, predictor = self._writer, self._reporter, self._predictor
        if crops:
            view = predictor.classifier.preprocessing
            self._ranks.run_on_rank0(lambda: keep_crops(self._images, view, predictor.device, reporter))
        if self._done and not writer.iteration.complete:
            reporter.note(
                f"Resuming iteration {writer.iteration.number} after {self._done:,} of {self._total:,} images."
            )
        embedder = None
        if self._predictor.features:
            embedder = Embedder(self._images, self._predictor, reporter, keep=writer.iteration.embeddings)
            writer.iteration = replace(writer.iteration, usual_distance=embedder.usual_distance)
        self._predictor.expect(len(self._remaining))
        reporter.advance("Labelling", self._done, self._total)
        with DeferredSignals() as stop:
            for share, done_after in self._waves():
                self._commit(self._ranks.all_gather(lambda: self._label(share, embedder, stop)), embedder)  # noqa: B023
                self._done = done_after
                if stop.asked and self._ranks.is_rank0:
                    stop.obey()
        reporter.advance("Labelling", self._total, self._total)
        near_copies = sum(self._ranks.all_gather(lambda: embedder.near_copies)) if embedder else 0
        iteration = self._ranks.run_on_rank0(lambda: self._finish(near_copies))
        if not self._ranks.is_rank0:
            self._store.catalog.refresh()
        return iteration

    def _waves(self) -> Iterator[tuple[Ids, int]]:
        """This rank's ids for each commit, and how many images are done after it.

        A wave is consecutive whole batches, cut in order of rank. So neither the batches nor the order of the rows
        depends on the number of ranks.
        """
        ranks, ids, before = self._ranks, self._remaining, self._done
        edges, start = self._predictor.edges(ids), 0
        length = len(edges) if ranks.alone else _FIRST_WAVE * ranks.size
        while start < len(edges) - 1:
            began, wave = time.monotonic(), edges[start : start + length + 1]
            mine = ranks.share(len(wave) - 1)
            yield ids[wave[mine.start] : wave[mine.stop]], before + int(wave[-1])
            start += length
            seconds = max(ranks.all_gather(lambda: time.monotonic() - began))  # noqa: B023
            growth = min(labels.COMMIT_SECONDS / seconds, _MAX_GROWTH, _MAX_IN_WAVE * ranks.size / np.ptp(wave))
            length = max(ranks.size, int(length * growth))

    def _label(self, ids: Ids, embedder: Embedder | None, stop: DeferredSignals) -> list[Failure]:
        """Label `ids`, and return the failures that are not yet committed. A lone rank commits as it goes."""
        writer, failed = self._writer, list[Failure]()
        with closing(self._predictor.predict(ImageReader(self._images), ids, writer.iteration.top_k)) as predictions:
            for prediction in predictions:
                writer.add(embedder.take(prediction) if embedder else prediction.labels)
                failed += prediction.failures
                self._done += self._ranks.size * (len(prediction.labels.ids) + len(prediction.failures))
                if self._ranks.alone and (writer.due or stop.asked or (embedder and embedder.due)):
                    self._commit([failed], embedder)
                    failed = []
                    if stop.asked:
                        stop.obey()
                self._reporter.advance("Labelling", min(self._done, self._total - 1), self._total)
        return failed

    def _commit(self, failed: list[list[Failure]], embedder: Embedder | None) -> None:
        writer, ranks = self._writer, self._ranks
        self.failed += [failure for some in failed for failure in some]
        if ranks.alone and writer.empty:
            return
        if embedder:
            ranks.in_turn(lambda: embedder.commit(writer.claim()))
        fragments = [fragment for written in ranks.all_gather(writer.write) for fragment in written]

        def publish() -> None:
            failures.update(self._store, self.failed)
            writer.publish(fragments)

        ranks.run_on_rank0(publish)

    def _finish(self, near_copies: int) -> Iteration:
        writer, remaining = self._writer, self._remaining
        if writer.empty:
            raise failures.lost(self.failed)
        if writer.iteration.embeddings:
            build_index(self._store, writer.iteration)
        if near_copies:
            self._reporter.note(
                f"{near_copies:,} pool images are near-copies of val or test images, and are kept out of "
                "training from now on. `images.near_copy_of` pairs them."
            )

        def tried(failure: Failure) -> bool:
            at = np.searchsorted(remaining, -1 if failure.id is None else failure.id)
            return bool(at < len(remaining) and remaining[at] == failure.id)

        failures.update(self._store, self.failed, tried)
        if self.failed:
            self._reporter.note(failures.describe(self.failed))
        return writer.finish()


def _unfinished(store: Store, planned: Iteration) -> Iteration | None:
    """The last iteration, if it is an unfinished run of the same job."""
    last = next(reversed(store.catalog.all(Iteration)), None)
    job = ("teacher_digest", "precision", "top_k", "embeddings", "distances", "removed")
    return last if last and not last.complete and all(getattr(last, n) == getattr(planned, n) for n in job) else None
