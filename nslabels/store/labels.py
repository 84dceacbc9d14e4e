"""An iteration's table of soft labels: one narrow row for each image."""

import time
from dataclasses import dataclass, replace
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from nslabels.store import Store, tables
from nslabels.store.images import Images
from nslabels.store.records import ClassList, Iteration

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "label_id": pa.int32(),
        "conf": pa.float32(),
        "margin": pa.float32(),
        "entropy": pa.float32(),
        "top_ids": pa.list_(pa.int32()),
        "top_probs": pa.list_(pa.float32()),
        "distance": pa.float32(),
        "prev_label_id": pa.int32(),  # in the previous iteration's class list
        "prev_conf": pa.float32(),
        "flips": pa.int32(),
    }
)
TOP_K = 16
# A commit is due at whichever comes first: the first bounds what a kill can lose, the second bounds memory.
COMMIT_SECONDS = 30.0
COMMIT_BYTES = 128 << 20


@dataclass(frozen=True)
class SoftLabels:
    """A teacher's output for n images."""

    ids: tables.Ids  # (n,)
    top_ids: NDArray[np.int32]  # (n, k), most likely first
    top_probs: NDArray[np.float32]  # (n, k)
    margin: NDArray[np.float32]  # (n,), these two from the whole distribution
    entropy: NDArray[np.float32]
    distance: NDArray[np.float32] | None = None  # (n,), to the nearest labelled image


def open_labels(store: Store, iteration: Iteration) -> tables.Table:
    return lance.dataset(store.uri(iteration.table), version=iteration.version)


def rest_share(top_probs: NDArray[Any], classes: int) -> NDArray[Any]:
    """(n, 1): the probability of each class outside the top k, which share the remaining mass evenly."""
    others = classes - top_probs.shape[1]
    rest: NDArray[Any] = (1 - top_probs.sum(1, keepdims=True)).clip(0) / max(others, 1) * (others > 0)
    return rest


def probabilities(top_ids: NDArray[Any], top_probs: NDArray[Any], classes: int) -> NDArray[Any]:
    """(n, classes): whole distributions, rebuilt from their top k."""
    dense = np.repeat(rest_share(top_probs, classes), classes, axis=1)
    np.put_along_axis(dense, top_ids, top_probs, axis=1)
    return dense


def translation(names: list[str], into: list[str]) -> tables.Ids:
    """For each of `names`, its index in `into`, or -1."""
    index = {name: position for position, name in enumerate(into)}
    return np.array([index.get(name, -1) for name in names], np.int64)


def plan_iteration(images: Images, classes: list[str], **teacher: Any) -> Iteration:
    """The record of the next iteration, as yet without a number. `teacher` is its fields that describe that."""
    complete = images.store.complete_iterations()
    previous = complete[-1].number if complete else None
    key = ClassList(names=classes).key
    return Iteration(number=0, classes=key, previous=previous, images_version=images.table.version, **teacher)


class LabelWriter:
    """Streams soft labels into a new iteration, or onto the end of a stored one.

    A new iteration takes its number at the first commit, so an early error leaves no trace.
    """

    def __init__(self, store: Store, iteration: Iteration, classes: list[str]) -> None:
        self._store, self.iteration, self._classes = store, iteration, classes
        self._table = tables.find(store.uri(iteration.table)) if iteration.number else None
        self._waiting: list[SoftLabels] = []
        self._bytes, self._since = 0, time.monotonic()
        self.done = np.empty(0, np.int64) if self._table is None else tables.ids(self._table)
        self._previous = None
        if iteration.previous is not None:
            previous = store.iteration(iteration.previous)
            self._previous = tables.ById(open_labels(store, previous))
            self._from_previous = pa.array(translation(store.classes(previous.classes), classes))

    @property
    def empty(self) -> bool:
        return self._table is None and not self._waiting

    @property
    def due(self) -> bool:
        return self._bytes > COMMIT_BYTES or time.monotonic() - self._since > COMMIT_SECONDS

    def add(self, labels: SoftLabels) -> None:
        if len(labels.ids):
            self._waiting.append(labels)
            self._bytes += labels.top_ids.nbytes + labels.top_probs.nbytes + 32 * len(labels.ids)

    def claim(self) -> Iteration:
        """Record the iteration, as unfinished, if it is new."""
        if not self.iteration.number:
            catalog = self._store.catalog
            self._store.keep_classes(self._classes)
            tables.pin(Images(self._store, self.iteration.images_version).table)
            self.iteration = catalog.put(lambda: replace(self.iteration, number=catalog.next_number(Iteration)))
        return self.iteration

    def commit(self) -> None:
        if self._waiting:
            self._table = tables.append(self._store.uri(self.claim().table), self._rows(), self._table)
            self._waiting, self._bytes, self._since = [], 0, time.monotonic()

    def finish(self) -> Iteration:
        """Commit the rest, and only then make the iteration visible to queries."""
        self.commit()
        assert self._table is not None
        digest = xxhash.xxh3_128()
        for batch in self._table.to_batches(columns=["id"], scan_in_order=True):
            digest.update(batch["id"].to_numpy().tobytes())
        complete = replace(
            self.iteration,
            version=tables.pin(self._table),
            images=self._table.count_rows(),
            id_digest=digest.hexdigest(),
        )
        return self._store.catalog.put(lambda: complete)

    def _rows(self) -> pa.Table:
        def joined(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(labels, name) for labels in self._waiting])

        ids, top_ids, top_probs = joined("ids"), joined("top_ids"), joined("top_probs")
        columns = [ids, top_ids[:, 0], top_probs[:, 0], joined("margin"), joined("entropy")]
        columns += [tables.list_column(top_ids), tables.list_column(top_probs)]
        distance = pa.nulls(len(ids), pa.float32()) if self._waiting[0].distance is None else joined("distance")
        return pa.table([*columns, distance, *self._history(ids, top_ids[:, 0])], schema=SCHEMA)

    def _history(self, ids: tables.Ids, label_ids: NDArray[np.int32]) -> list[pa.Array]:
        if self._previous is None:
            return [pa.nulls(len(ids), kind) for kind in SCHEMA.types[-3:]]
        before = self._previous.take(ids, ["label_id", "conf", "flips"])
        flipped = pc.not_equal(self._from_previous.take(before["label_id"]), label_ids).cast(pa.int32())
        return [before["label_id"], before["conf"], pc.add(before["flips"].fill_null(0), flipped)]
