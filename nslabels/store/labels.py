"""An iteration's table of soft labels: one narrow row for each image."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from lance.fragment import FragmentMetadata
from numpy.typing import NDArray

from nslabels.errors import require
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
_OTHER_BYTES = 32  # in a row, besides its top classes
COMMIT_SECONDS = 30.0  # bounds what a kill can lose
COMMIT_BYTES = 128 << 20  # bounds memory


class RowBuffer[Batch]:
    """The batches that a writer holds. They are `due` once they have waited long enough, or grown large enough."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._bytes = 0
        self._started = time.monotonic()

    @property
    def due(self) -> bool:
        return self._bytes > COMMIT_BYTES or time.monotonic() - self._started > COMMIT_SECONDS

    def add(self, batch: Batch, size: int) -> None:
        """Hold a batch of `size` bytes, unless it is empty."""
        if size:
            self.batches.append(batch)
            self._bytes += size

    def take(self) -> list[Batch]:
        """Return the batches, and start again."""
        batches = self.batches
        self.batches = []
        self._bytes = 0
        self._started = time.monotonic()
        return batches


@dataclass(frozen=True)
class SoftLabels:
    """A teacher's output for n images."""

    ids: tables.Ids  # (n,)
    top_ids: NDArray[np.int32]  # (n, k), most likely first
    top_probs: NDArray[np.float32]  # (n, k)
    margin: NDArray[np.float32]  # (n,), these two from the whole distribution
    entropy: NDArray[np.float32]
    distance: NDArray[np.float32] | None = None  # (n,), to the nearest labelled image; NaN if unknown


def open_labels(store: Store, iteration: Iteration) -> tables.Table:
    return tables.get(store.uri(iteration.table), iteration.version, iteration.top_k)


def id_digest(table: tables.Table) -> str:
    """Return a digest that is equal for two tables that have the same images in the same order."""
    digest = xxhash.xxh3_128()
    for batch in table.to_batches(columns=["id"], batch_size=tables.SCAN_ROWS, scan_in_order=True):
        digest.update(batch["id"].to_numpy())
    return digest.hexdigest()


def rest_share(top_probs: NDArray[Any], classes: int) -> NDArray[Any]:
    """Return the (n, 1) probability of each class outside the top k. Those share the remaining mass evenly."""
    others = classes - top_probs.shape[1]
    remaining: NDArray[Any] = (1 - top_probs.sum(1, keepdims=True)).clip(0)
    return remaining / others if others > 0 else np.zeros_like(remaining)


def probabilities(top_ids: NDArray[Any], top_probs: NDArray[Any], classes: int) -> NDArray[Any]:
    """Return whole (n, classes) distributions, rebuilt from their top k."""
    dense = np.repeat(rest_share(top_probs, classes), classes, axis=1)
    np.put_along_axis(dense, top_ids, top_probs, axis=1)
    return dense


def class_index_map(names: list[str], into: list[str]) -> tables.Ids:
    """Return the index in `into` of each of `names`, or -1."""
    index = {name: position for position, name in enumerate(into)}
    return np.array([index.get(name, -1) for name in names], np.int64)


def on_val(images: Images, labels: tables.ById, classes: list[str]) -> tuple[tables.Ids, tables.Ids]:
    """Return the true and the predicted label ids of the val images in `labels`. A class that it lacks is -1."""
    val = images.with_labels("val")
    predicted = labels.take(val["id"].to_numpy(), ["label_id"])["label_id"].fill_null(-1).to_numpy()
    return class_index_map(val["true_label"].to_pylist(), classes)[predicted >= 0], predicted[predicted >= 0]


def plan_iteration(images: Images, classes: list[str], **teacher: Any) -> Iteration:
    """Return the next iteration's record, as yet without a number. `teacher` has the fields about its teacher."""
    complete = images.store.complete_iterations()
    previous = complete[-1].number if complete else None
    key = ClassList(names=classes).key
    return Iteration(number=0, classes=key, previous=previous, images_version=images.version, **teacher)


def count_written(store: Store, iteration: Iteration) -> int:
    """Return how many images an iteration has so far, be it planned, unfinished or complete."""
    table = tables.find(store.uri(iteration.table)) if iteration.number else None
    return 0 if table is None else table.count_rows()


def claim(store: Store, iteration: Iteration, classes: list[str]) -> Iteration:
    """Number a planned iteration, and record it as unfinished."""
    if iteration.number:
        return iteration
    store.keep_classes(classes)
    Images(store, iteration.images_version).pin()
    return store.catalog.put(lambda: replace(iteration, number=store.catalog.next_number(Iteration)))


class LabelWriter:
    """Streams soft labels into a new iteration, or onto the end of a stored one.

    A new iteration takes its number at the first commit, so an early error leaves no trace.
    """

    def __init__(self, store: Store, iteration: Iteration, classes: list[str]) -> None:
        self.iteration = iteration
        self._store = store
        self._classes = classes
        self._table = tables.find(store.uri(iteration.table)) if iteration.number else None
        self._buffer = RowBuffer[SoftLabels]()
        self.done = np.empty(0, np.int64) if self._table is None else tables.ids(self._table)
        self._previous = None
        if (previous := store.catalog.find(Iteration, iteration.previous or 0)) and previous.complete:
            self._previous = tables.ById(open_labels(store, previous))
            self._from_previous = pa.array(class_index_map(store.classes(previous.classes), classes))

    @property
    def empty(self) -> bool:
        return self._table is None and not self._buffer.batches

    @property
    def due(self) -> bool:
        return self._buffer.due

    def add(self, labels: SoftLabels) -> None:
        self._buffer.add(labels, labels.top_ids.nbytes + labels.top_probs.nbytes + _OTHER_BYTES * len(labels.ids))

    def claim(self) -> Iteration:
        self.iteration = claim(self._store, self.iteration, self._classes)
        return self.iteration

    def write(self) -> list[FragmentMetadata]:
        """Write what is waiting, for `publish`. That may happen in another process."""
        batches = self._buffer.take()
        return tables.write(self._store.uri(self.claim().table), self._rows(batches)) if batches else []

    def publish(self, fragments: list[FragmentMetadata]) -> None:
        if fragments:
            self._table = tables.extend(self._store.uri(self.iteration.table), fragments, SCHEMA, self._table)

    def commit(self) -> None:
        self.publish(self.write())

    def finish(self) -> Iteration:
        """Commit the rest, and only then make the iteration visible to queries."""
        self.commit()
        assert self._table is not None
        complete = replace(
            self.iteration,
            version=tables.pin(self._table),
            images=self._table.count_rows(),
            id_digest=id_digest(self._table),
        )

        def unless_removed() -> Iteration:
            removed = self._store.catalog.get(Iteration, complete.number).removed
            require(not removed, f"`gc` removed iteration {complete.number} meanwhile. Run this command again.")
            return complete

        return self._store.catalog.put(unless_removed)

    def _rows(self, batches: list[SoftLabels]) -> pa.Table:
        def joined(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(labels, name) for labels in batches])

        ids, top_ids, top_probs = map(joined, ["ids", "top_ids", "top_probs"])
        columns = [ids, top_ids[:, 0], top_probs[:, 0], joined("margin"), joined("entropy")]
        columns += [tables.list_column(top_ids), tables.list_column(top_probs)]
        distance = pa.nulls(len(ids), pa.float32())
        if batches[0].distance is not None:
            distance = pa.array(joined("distance"), from_pandas=True)  # which makes NaN null
        return pa.table([*columns, distance, *self._history(ids, top_ids[:, 0])], schema=SCHEMA)

    def _history(self, ids: tables.Ids, label_ids: NDArray[np.int32]) -> list[pa.Array]:
        if self._previous is None:
            return [pa.nulls(len(ids), kind) for kind in SCHEMA.types[-3:]]
        before = self._previous.take(ids, ["label_id", "conf", "flips"])
        flipped = pc.not_equal(self._from_previous.take(before["label_id"]), label_ids).cast(pa.int32())
        return [before["label_id"], before["conf"], pc.add(before["flips"].fill_null(0), flipped)]
