"""What the labelling page's server knows, and the loop that refits the head whenever the store changes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from nslabels.active.learner import UNDECIDED, Fit, Learner
from nslabels.errors import NslabelsError, first_line, require
from nslabels.label_page import held_out
from nslabels.options.label_page import LabelOptions
from nslabels.progress import Notice, Progress, Reporter
from nslabels.sources.retire import matching_images
from nslabels.store import Store, tables
from nslabels.store.images import Images

_QUEUE = 24  # images, which a quick person takes 10 s over
_LABELS_BEFORE_VAL = 10  # the first labels are too valuable to hold any out
_POLL_SECONDS = 2  # for what other commands write


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The outcome of one refit. It never changes, so any thread may read it."""

    images: Images
    fit: Fit | None  # None while there are no features
    queue: list[int]
    sample: held_out.Sample
    classes: list[str]
    labeled: Counter[str]
    val: Counter[str]
    undecided: int
    accuracy: held_out.Accuracy | None


class _Stopped(BaseException):
    """This ends the computing of features when the page is closed."""


class Session:
    """This holds the newest images and the newest refit for the server's threads. `run` keeps both up to date."""

    def __init__(self, store: Store, options: LabelOptions) -> None:
        self.store = store
        self.images = Images(store)
        self.skipped: frozenset[int] = frozenset()
        self.progress: Progress | None = None
        self.problem: str | None = None  # why there are no suggestions
        self.failure: BaseException | None = None  # that stopped the server
        self.is_loading = True
        self._options = options
        self._reporter = Reporter(self._report)
        self._learner: Learner | None = None
        self._learning = threading.Lock()
        self._saving = threading.Lock()
        self._changed = threading.Event()
        self._stopped = threading.Event()
        self._is_refitting = False
        self._matching: tables.Ids | None = None

        require(self.images.count, "The store has no images yet. Add some with `nslabels add FOLDER`.")
        held_out.check_options(self.images, options)
        if options.where is not None:
            self._matching = matching_images(self.images, (), options.where, "true")["id"].to_numpy()
        self.snapshot = self._refit(self.images)
        require(
            self.snapshot.undecided or options.where is None,
            f"No pool image that is still to be labelled meets `{options.where}`.",
        )

    @property
    def is_behind(self) -> bool:
        """Whether the snapshot is about to be replaced."""
        return self._changed.is_set() or self._is_refitting

    def run(self) -> None:
        """Refit after each change until `stop` is called. Decisions that come during a refit share the next one."""
        loading = threading.Thread(target=self._load, daemon=True)
        loading.start()
        try:
            while not self._stopped.is_set():
                is_changed = self._changed.wait(_POLL_SECONDS)
                self._is_refitting = is_changed
                self._changed.clear()
                if not self._stopped.is_set():
                    self._catch_up(is_changed)
                self._is_refitting = False
        except _Stopped:
            pass
        finally:
            self._stopped.set()
            with self._saving:
                loading.join()

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()

    @contextmanager
    def saving(self) -> Iterator[Store]:
        """Yield the store to one writer at a time, and refit afterwards."""
        with self._saving:
            require(not self._stopped.is_set(), "The server is stopping.")
            store = Store.open(self.store.path)  # a new handle, since another command may have renamed a class
            yield store
            self.images = Images(store)
        self._changed.set()

    @contextmanager
    def learner(self) -> Iterator[Learner]:
        """Yield the learner to one thread at a time."""
        require(self._learner, self.problem or "The features are still being computed. Try again when they are ready.")
        assert self._learner is not None
        with self._learning:
            yield self._learner

    def skip(self, ids: frozenset[int]) -> None:
        """Leave these images out of the queue, in place of those that were left out."""
        self.skipped = ids
        self._changed.set()

    def _load(self) -> None:
        options = self._options
        try:
            store = Store.open(self.store.path)
            self._learner = Learner(store, self._reporter, options.model, options.where, options.device)
        except _Stopped:
            pass
        except Exception as error:
            if options.model or options.device:  # what was asked for can't be done
                self.failure = error
                self.stop()
            else:
                self._complain(error)
        finally:
            self.progress = None
            self._changed.set()
            self.is_loading = False

    def _catch_up(self, is_changed: bool) -> None:
        try:
            with self._saving:
                newest = Images(Store.open(self.store.path))
                if newest.version != self.images.version:
                    self.images = newest
                images = self.images
            if is_changed or images is not self.snapshot.images:
                self.snapshot = self._refit(images)
                self.problem = None if self._learner else self.problem
        except Exception as error:  # labelling can go on with the last suggestions, and the page says so
            self._complain(error)
        self.progress = self.progress if self.is_loading else None

    def _complain(self, error: Exception) -> None:
        problem = f"The suggestions can't be made: {error if isinstance(error, NslabelsError) else first_line(error)}"
        if problem != self.problem and self._options.progress:
            self._options.progress(Notice(problem))
        self.problem = problem

    def _report(self, event: Progress | Notice) -> None:
        if self._stopped.is_set():
            raise _Stopped
        if isinstance(event, Progress):
            self.progress = event
        if self._options.progress:
            self._options.progress(event)

    def _refit(self, images: Images) -> Snapshot:
        labeled = images.class_counts()
        pool = images.ids(UNDECIDED)
        if self._matching is not None:
            pool = np.intersect1d(pool, self._matching, assume_unique=True)
        sample = held_out.reserve(images, pool, self._options)
        skip = {*self.skipped, *sample.ids}
        fit = None
        if self._learner:
            with self.learner() as learner:
                fit = learner.fit(images)
            queue = fit.next(_QUEUE, skip=skip)
        else:
            free = pool[~np.isin(pool, list(skip))]
            queue = np.random.default_rng().choice(free, min(len(free), _QUEUE), replace=False)
        is_early = labeled.total() < _LABELS_BEFORE_VAL and sample.fraction < 1 and len(queue)
        added = {name: place for place, name in enumerate(images.store.class_changes.added)}
        return Snapshot(
            images=images,
            fit=fit,
            queue=queue.tolist(),
            sample=replace(sample, fraction=0) if is_early else sample,
            # New classes go last, so that the others keep their digits.
            classes=sorted(images.classes(), key=lambda name: (added.get(name, -1), name)),
            labeled=labeled,
            val=Counter(images.with_labels("val")["true_label"].to_pylist()),
            undecided=len(pool),
            accuracy=held_out.accuracy(images, fit) if fit else None,
        )
