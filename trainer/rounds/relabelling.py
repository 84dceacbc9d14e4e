"""A run's `infer` and `query`. What an earlier attempt at the same run has stored is used again."""

import re
import time
from typing import Any

from nslabels.options.selection import QueryOptions
from nslabels.progress import Notice, Progress, Reporter
from nslabels.selection.query import query
from nslabels.store import tables
from nslabels.store.images import Images
from nslabels.store.labels import on_val, open_labels
from nslabels.store.records import Iteration, Manifest
from nslabels.trainer.learner import Workshop
from nslabels.vision.backend import count_flops, worth_compiling
from nslabels.vision.device import pick_precision
from nslabels.vision.labelling import LabellingJob
from nslabels.vision.models import Classifier
from nslabels.vision.predictor import Predictor


class Relabeller:
    """The run began after iteration `after`. `seconds` is the time spent here."""

    def __init__(self, shop: Workshop, after: int, precision: str, compile: bool | None, *, crops: bool) -> None:
        self._crops = crops
        self._shop, self._after, self._compile = shop, after, compile
        self._precision = pick_precision(precision, shop.device)
        self.seconds = 0.0
        self._reporter, self._told = Reporter(self._tell_once), set[str]()

    def expect(self, teacher: Classifier, images: int) -> None:
        """Compiling is worth it by all the passes to come, not by one."""
        if self._compile is None:
            flops = count_flops(teacher.network, teacher.preprocessing.input_size)
            self._compile = worth_compiling(self._shop.device, self._precision, flops * images, training=False)

    def label(
        self, teacher: Classifier, snapshot: int | None = None, *, newest: bool = False, features: bool = False
    ) -> Iteration:
        """With `newest`, an earlier iteration serves only if it is the store's last.

        The teacher's `features` give each image's distance, and find the near-copies of held-out images.
        """
        shop, started = self._shop, time.perf_counter()
        iteration = shop.lead(lambda: self._labelled(teacher, newest, features))
        if iteration is None:
            # A stored model is built differently, so it shares no compiled code, and is judged by its one pass.
            compile = self._compile if snapshot or self._compile is False else None
            predictor = Predictor(
                teacher,
                shop.device,
                self._precision,
                self._reporter,
                compile=compile,
                features=features,
                caches=shop.caches,
            )
            iteration = LabellingJob(shop.store, predictor, shop.ranks, self._reporter, snapshot=snapshot).run(
                crops=self._crops
            )
        self.seconds += time.perf_counter() - started
        return iteration

    def select(self, iteration: Iteration, options: dict[str, Any]) -> Manifest:
        started, store = time.perf_counter(), self._shop.store
        rules = {name: value for name, value in options.items() if value and name not in ("predicate", "balance")}

        def number() -> int | None:
            wanted = iteration.number, Images(store).table.version, options["predicate"], options["balance"], rules
            for old in store.kept_manifests():
                if (old.iteration, old.images_version, old.predicate, old.balance, old.rules) == wanted:
                    return old.number
            progress = self._reporter
            return query(
                QueryOptions(**options, iteration=iteration.number, out=None, store=store.path, progress=progress)
            ).manifest

        manifest = store.catalog.get(Manifest, self._shop.lead(number) or 0)
        self.seconds += time.perf_counter() - started
        return manifest

    def val_accuracy(self, iteration: Iteration) -> float | None:
        store = self._shop.store
        truth, said = on_val(
            Images(store), tables.ById(open_labels(store, iteration)), store.classes(iteration.classes)
        )
        return float((truth == said).mean()) if len(said) else None

    def _tell_once(self, event: Progress | Notice) -> None:
        """Each relabelling would give the same notices again, with other figures."""
        if isinstance(event, Notice):
            gist = re.sub(r"[\d,.%]+|\(.*?\)", "", event.text.partition(":")[0])
            if gist in self._told:
                return
            self._told.add(gist)
        self._shop.reporter(event)

    def _labelled(self, teacher: Classifier, newest: bool, features: bool) -> Iteration | None:
        store = self._shop.store
        complete, version = store.complete_iterations(), Images(store).table.version
        distances = features and bool(Images(store).class_counts())
        for iteration in reversed(complete[-1:] if newest else complete):
            ours = iteration.number > self._after
            current = iteration.number == self._after and iteration.images_version == version and iteration.top_k > 1
            current &= iteration.embeddings or iteration.distances or not features
            if iteration.teacher_digest == teacher.digest and iteration.distances >= distances and (ours or current):
                return iteration
        return None
