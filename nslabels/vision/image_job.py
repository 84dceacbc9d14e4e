"""A pass over images that writes a row for each: shared between ranks, and committed as it goes, so it can resume."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Protocol

import numpy as np

from nslabels.progress import Reporter
from nslabels.signals import DeferredSignals
from nslabels.store import Store, failures, labels
from nslabels.store.failures import Failure
from nslabels.store.tables import Ids
from nslabels.vision.distributed import Ranks

_FIRST_WAVE = 8  # batches for each rank
_MAX_GROWTH = 32
_MAX_IN_WAVE = 500_000  # images for each rank


class Rows(Protocol):
    @property
    def ids(self) -> Ids: ...


type Process[Batch: Rows] = Callable[[Ids], Generator[tuple[Batch, list[Failure]], None, None]]


class Writer[Written: Rows](Protocol):
    """Each rank adds and writes its own rows. The first rank publishes what all have written, in one commit."""

    @property
    def empty(self) -> bool: ...
    @property
    def due(self) -> bool: ...
    def add(self, rows: Written, /) -> None: ...
    def write(self) -> list[Any]: ...
    def publish(self, written: list[Any], /) -> None: ...


class ImageJob[Batch: Rows]:
    """Gives ids to `process`, which turns each into a row or a failure, and gives the rows to `writer`."""

    def __init__(
        self, task: str, store: Store, process: Process[Batch], writer: Writer[Batch], ranks: Ranks, reporter: Reporter
    ) -> None:
        self._task = task
        self._store = store
        self._process = process
        self._writer = writer
        self._ranks = ranks
        self._reporter = reporter
        self._failed: list[Failure] = []
        self._done = 0
        self._total = 0

    def run(self, ids: Ids, edges: Ids, done: int = 0) -> list[Failure]:
        """Process `ids`, which are sorted, and return their failures. Ctrl-C and SIGTERM wait for a commit.

        `edges` is where in them each batch starts and the last one ends. `done` counts an earlier attempt's images.
        """
        self._done = done
        self._total = done + len(ids)
        self._reporter.advance(self._task, done, self._total)
        with DeferredSignals() as stop:
            for mine, end in self._waves(edges):
                shares = self._ranks.all_gather(partial(self._work, ids[mine], stop))
                self._failed += [failure for _, failed in shares for failure in failed]
                self._ranks.run_on_rank0(partial(self._publish, [part for written, _ in shares for part in written]))
                self._done = done + end
                if stop.asked and self._ranks.is_rank0:
                    stop.obey()
        self._reporter.advance(self._task, self._total, self._total)
        self._ranks.run_on_rank0(partial(self._record_failures, ids))
        return self._failed

    def _waves(self, edges: Ids) -> Iterator[tuple[slice, int]]:
        """Yield this rank's part of the ids for each commit, and where that commit's ids end.

        A wave is consecutive whole batches, cut in order of rank. So neither the batches nor the order of the rows
        depends on the number of ranks. Waves grow until each takes about the time between commits.
        """
        ranks = self._ranks
        length = len(edges) if ranks.alone else _FIRST_WAVE * ranks.size
        start = 0
        while start < len(edges) - 1:
            began = time.monotonic()
            wave = edges[start : start + length + 1]
            mine = ranks.share(len(wave) - 1)
            yield slice(wave[mine.start], wave[mine.stop]), int(wave[-1])
            start += length
            seconds = max(ranks.all_gather(partial(float, time.monotonic() - began)))
            growth = min(labels.COMMIT_SECONDS / seconds, _MAX_GROWTH, _MAX_IN_WAVE * ranks.size / np.ptp(wave))
            length = max(ranks.size, int(length * growth))

    def _work(self, ids: Ids, stop: DeferredSignals) -> tuple[list[Any], list[Failure]]:
        """Process this rank's ids. Return what it wrote and what failed, but for what a lone rank has committed."""
        written: list[Any] = []
        failed: list[Failure] = []
        with closing(self._process(ids)) as batches:
            for rows, lost in batches:
                self._writer.add(rows)
                failed += lost
                self._done += self._ranks.size * (len(rows.ids) + len(lost))
                if self._ranks.alone and (self._writer.due or stop.asked):
                    self._failed += failed
                    failed = []
                    self._publish(self._writer.write())
                    if stop.asked:
                        stop.obey()
                elif self._writer.due:  # the commit waits for the other ranks, but the memory need not
                    written += self._writer.write()
                self._reporter.advance(self._task, min(self._done, self._total - 1), self._total)
        return written + self._writer.write(), failed

    def _publish(self, written: list[Any]) -> None:
        if written or not self._writer.empty:
            failures.update(self._store, self._failed)
            self._writer.publish(written)

    def _record_failures(self, ids: Ids) -> None:
        """Forget the earlier failures of images that have worked this time. If none has, there is only the error."""
        if self._writer.empty:
            raise failures.lost(self._failed)

        def tried(failure: Failure) -> bool:
            at = np.searchsorted(ids, -1 if failure.id is None else failure.id)
            return bool(at < len(ids) and ids[at] == failure.id)

        failures.update(self._store, self._failed, tried)
        if self._failed:
            self._reporter.note(failures.describe(self._failed))
