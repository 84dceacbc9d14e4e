"""One model's training, from its settings to its record in the store. `train` and `run` both drive it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nslabels.errors import NslabelsError, require
from nslabels.limits import check_classes
from nslabels.progress import Reporter
from nslabels.signals import DeferredSignals
from nslabels.store import Store, failures, lineage, model_files, tables
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader
from nslabels.store.records import Manifest, Metrics, Model
from nslabels.trainer import lessons, saving, student
from nslabels.trainer.checkpoints import Checkpoints, key_of
from nslabels.trainer.defaults import Survey, inherited, plan, views
from nslabels.trainer.feed import Feed, Part
from nslabels.trainer.loop import Loop
from nslabels.trainer.meter import Meter
from nslabels.vision import models
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import pick_precision, seeded
from nslabels.vision.distributed import SINGLE_RANK, Ranks, Result
from nslabels.vision.loader import Loader
from nslabels.vision.preprocessing import Normalize


@dataclass(frozen=True, kw_only=True)
class Workshop:
    """Where training happens."""

    store: Store
    device: torch.device
    ranks: Ranks
    reporter: Reporter
    caches: ImageCaches | None = None  # a run's, to keep decoded images from one model to the next

    @property
    def in_run(self) -> bool:
        return self.caches is not None

    def lead(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the lead. Afterwards every rank has its result, and sees what it wrote."""
        result = self.ranks.run_on_rank0(work)
        self.store.catalog.refresh()
        return result


class Learner:
    """`asked` holds options of `train`. A later learner with the same `command` carries on from its checkpoint.

    Given the size of the `pool`, it is to learn from a series of manifests, of which `manifest` is the first.
    """

    def __init__(
        self,
        shop: Workshop,
        manifest: Manifest | None,
        asked: dict[str, Any],
        command: object,
        *,
        pool: int | None = None,
        board: str | None = None,
    ) -> None:
        store, device, self._shop = shop.store, shop.device, shop
        self.source = store.iteration(manifest.iteration) if manifest else None
        self._teaching = {option: asked[option] for option in ("hard", "temperature", "smoothing")}
        self._manifest, self._pseudo = manifest, self._pseudo_labeled(manifest) if manifest else None
        self.images = Images(store)
        classes = lessons.classes_for(self.images, self.source)
        check_classes(len(classes), "The model")
        labeled = lessons.labeled(self.images, classes, asked["smoothing"], corrected=shop.in_run)
        self._labeled = None if asked["pseudo_only"] else labeled
        ids = (part.ids if part else np.empty(0, np.int64) for part in (self._labeled, self._pseudo))
        self.survey = Survey.of(self.images, *ids)

        self._checkpoints = Checkpoints(store, [command, device.type])
        self._saved = None if asked.get("restart") else self._checkpoints.load()
        # These two defaults follow the machine, and a job may resume on another.
        asked = asked | (self._saved["length"] if self._saved else {})
        asked["precision"] = pick_precision(asked["precision"], device, training=True)
        first = self.survey.first_model(device)
        self.origin = student.choose_origin(store, asked.get("model"), asked.get("init"), self.source, first)
        asked = inherited(store, self.origin, self.source, self.survey, device, asked["aug"]) | asked
        with seeded(device, asked["seed"]):
            self._student = student.build(self.origin, classes, asked["img_size"], asked, shop.reporter)
        network, survey = self._student.network, replace(self.survey, pseudo_labeled=pool or self.survey.pseudo_labeled)
        # A run's student that continues a line from scratch has as much to learn as one from scratch.
        line = lineage.parents(store, self.origin.record if pool else None)
        kind = {"pretrained": self.origin.pretrained and (not line or line[-1].pretrained), "relabelled": bool(pool)}
        self.recipe = plan(asked | self._student.drops, survey, device, shop.ranks.size, network, **kind)
        view, self._canvas = views(network, self.recipe.img_size, self.survey)
        self._start = models.Classifier(name="", network=network, classes=classes, preprocessing=view)

        pinned = manifest if pool is None else None
        self._data = [self._start.digest, self._labeled and self._labeled.digest(), pinned and pinned.digest]
        self.job = key_of([command, self._data, pinned and pinned.iteration])
        shop.ranks.require_same("settings or data", (self.job, self.recipe))
        self.meter = Meter(self.recipe, shop.ranks, shop.reporter, board)
        self._loop: Loop | None = None
        self.manifests: list[int] = self._saved["manifests"] if self._saved else []
        self.until: int = self._saved["until"] if self._saved else 0  # where the last manifest's steps end
        self.failed: set[Failure] = set()

    @property
    def done(self) -> int:
        return self._loop.done if self._loop else self._saved["step"] if self._saved else 0

    @property
    def parts(self) -> list[Part]:
        labeled, pseudo, recipe = self._labeled, self._pseudo, self.recipe
        if labeled and pseudo:
            return [Part(labeled, recipe.labeled_in_batch), Part(pseudo, recipe.batch_size - recipe.labeled_in_batch)]
        return [Part(only, recipe.batch_size) for only in (labeled, pseudo) if only]

    @property
    def parameters(self) -> int:
        return models.count_parameters(self._start.network)

    def learn(self, manifest: Manifest | None, until: int) -> None:
        """Take the steps up to `until`, on `manifest` and the labelled images."""
        shop, meter = self._shop, self.meter
        with seeded(shop.device, self.recipe.seed), self._with_room():
            if manifest and manifest != self._manifest:
                self._manifest, self._pseudo = manifest, self._pseudo_labeled(manifest)
            feed = self._feed(hold=True)
            loop, self.until = self._begun(feed), until
            self.manifests += [manifest.number] if manifest and manifest.number not in self.manifests else []
            meter.advance(loop.done)
            before, started = meter.seconds, time.perf_counter()
            with closing(feed.batches(range(loop.done, until), shop.ranks)) as batches, DeferredSignals() as stop:
                for loss in loop.steps(batches, until):
                    meter.seconds = before + time.perf_counter() - started
                    if shop.ranks.is_rank0 and (self._checkpoints.due or stop.asked) and loop.done < self.recipe.steps:
                        self._require_finite([loss, *loop.network.state_dict().values()])
                        self._keep(loss)
                        if stop.asked:
                            stop.obey()
                    meter.stepped(loop.done, loss)
                    if not math.isfinite(meter.loss):
                        raise self._diverged()
            self._require_finite(loop.average.network.state_dict().values())
        meter.waited += feed.waited
        self.failed.update(*shop.ranks.all_gather(lambda: feed.failed))

    def pace(self) -> float:
        """The seconds that a step takes, from a trial. The learner is of no further use."""
        shop, (warm, timed) = self._shop, (2, 4) if self._shop.device.type == "cpu" else (10, 40)
        with seeded(shop.device, 0), self._with_room():
            loop = Loop(self._start.network, *self._loop_settings())
            steps = loop.steps(self._feed(hold=False).batches(range(warm + timed), shop.ranks), 0)
            ticks = [(loss.item(), time.perf_counter())[1] for loss in steps]
        return max(shop.ranks.all_gather(lambda: float(np.median(np.diff(ticks[warm - 1 :])))))

    def classifier(self, name: str) -> models.Classifier:
        """The moving average as it is now: the lead's, on every rank."""
        network = self._begun(None).average.saved()
        if not self._shop.ranks.alone:
            network.load_state_dict(self._shop.ranks.run_on_rank0(lambda: dict(network.named_buffers())), strict=False)
        return replace(self._start, name=name, network=network)

    def save(self, name: str | None, role: str, run: int | None = None) -> Model:
        """For the lead to call. The model is not yet promoted, and its name is claimed until it is released."""
        store, origin = self._shop.store, self.origin
        if self.failed:
            failures.update(store, self.failed)
            self._shop.reporter.note(failures.describe(self.failed))
        classifier = replace(self._start, network=self._begun(None).average.saved())
        record = Model(
            name="",
            architecture=origin.config["architecture"],
            origin=origin.name,
            pretrained=origin.pretrained,
            parent=origin.record.name if origin.record and origin.pretrained else None,
            classes=store.keep_classes(classifier.classes),
            parameters=self.parameters,
            digest=classifier.digest,
            files={},
            manifests=self.manifests,
            images_version=self.images.table.version,
            recipe=self.recipe.as_options(),
            promoted=False,
            val_accuracy=None,
            seconds=self.meter.seconds,
            run=run,
            job=self.job,
        )
        points = self.meter.points
        store.catalog.put(lambda: Metrics(job=self.job, digest=record.digest, points=points))
        return model_files.save(store, record, saving.files_of(classifier), name, role)

    def close(self) -> None:
        """For the lead to call, once the model is stored."""
        self.meter.close()
        self._checkpoints.discard()

    def _pseudo_labeled(self, manifest: Manifest) -> lessons.Lessons:
        return lessons.pseudo_labeled(self._shop.store, manifest, self._teaching, self._shop.ranks, self._shop.reporter)

    def _feed(self, *, hold: bool) -> Feed:
        shop, recipe, parts = self._shop, self.recipe, self.parts
        # Both versions are pinned, so `gc` can't take them from under a long training.
        version = max(self.images.table.version, self._manifest.images_version if self._manifest else 0)
        feed = Feed(
            Loader(ImageReader(Images(shop.store, version), training=True), self._canvas, shop.device),
            parts,
            shop.device,
            recipe.seed,
        )
        often = sum(len(part.lessons.ids) for part in parts) <= recipe.steps * recipe.batch_size / shop.ranks.size
        if hold and (often or shop.in_run):
            feed.hold(shop.caches or ImageCaches(), shop.reporter)
        return feed

    def _loop_settings(self) -> tuple[Normalize, Any, torch.device, Ranks, Reporter]:
        shop = self._shop
        return Normalize(self._start.preprocessing), self.recipe, shop.device, shop.ranks, shop.reporter

    def _begun(self, feed: Feed | None) -> Loop:
        """The loop, set up on first use: from the checkpoint, or else with a head that suits `feed`."""
        if self._loop is not None:
            return self._loop
        shop, saved, network = self._shop, self._saved, self._start.network
        if saved:
            require(saved["data"] == self._data, _changed(shop.store, saved, self._data))
        elif feed and self._student.new_head and self.origin.pretrained:
            wanted = min(self.survey.labeled + self.survey.pseudo_labeled, max(512, 10 * len(self._start.classes)))
            batches = feed.batches(range(math.ceil(wanted / self.recipe.batch_size)), SINGLE_RANK)
            student.imprint(network.to(shop.device), batches, self._start.preprocessing)
        self._loop = Loop(network, *self._loop_settings())
        if saved:
            self._loop.load_state_dict(saved)
            self.meter.load_state_dict(saved["meter"], shop.device)
            self.meter.stepped(saved["step"], saved["loss"].to(shop.device))
            shop.reporter.note(f"Resuming after step {saved['step']:,} of {self.recipe.steps:,}.")
        self._saved = None
        shop.ranks.run_on_rank0(lambda: tables.pin(self.images.table))
        return self._loop

    def _keep(self, loss: torch.Tensor) -> None:
        loop, recipe = self._begun(None), self.recipe
        course = {"data": self._data, "manifests": self.manifests, "until": self.until, "loss": loss}
        course |= {"length": {"steps": recipe.steps, "batch_size": recipe.batch_size}, "meter": self.meter.state_dict()}
        files = saving.files_of(replace(self._start, network=loop.average.saved()))
        self._checkpoints.save(loop.state_dict() | course, files)

    def _require_finite(self, tensors: Iterable[torch.Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise self._diverged()

    def _diverged(self) -> NslabelsError:
        good = self._checkpoints
        kept = f" The last good weights, of step {good.step:,}, are kept: --init {good.folder}" if good.step else ""
        return NslabelsError(
            f"Training diverged to NaN or infinity by step {self.done:,}, and no model was saved. "
            f"Lower --lr from {self.recipe.lr:g}, or try --precision fp32.{kept}"
        )

    @contextmanager
    def _with_room(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            recipe = self.recipe
            raise NslabelsError(
                f"{self._shop.device} ran out of memory in training. Lower --batch-size from {recipe.batch_size:,} or "
                f"--img-size from {recipe.img_size}, choose a smaller --model, or share each batch with --devices."
            ) from None


def _changed(store: Store, saved: dict[str, Any], data: list[Any]) -> str:
    stopped = f"This training was stopped after step {saved['step']:,}, and"
    if saved["data"][2] == data[2]:
        return f"{stopped} its labelled images or starting weights have changed since. Pass --restart to start again."
    table = store.uri(store.catalog.get(Manifest, saved["manifests"][0]).table)
    return (
        f"{stopped} its manifest has changed since. Pass --restart to start again on the new one; or, to carry on, "
        f"put the old one back: it is {table}."
    )
