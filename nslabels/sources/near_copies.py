"""Finding the images that are val or test images in another form, so that none of them is trained on.

It needs no model. Each image gets a thumbnail once, and is compared once with each held-out image.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.limits import BadImage
from nslabels.progress import Reporter
from nslabels.sources.image_match import THUMBNAIL_SIDE, Picture, is_faint, is_same_picture, standardised, thumbnail
from nslabels.store import Store, tables
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, HELD_OUT, Images
from nslabels.store.labels import RowBuffer
from nslabels.store.reader import File, ImageReader, Reader
from nslabels.store.revision import mark_near_copies
from nslabels.store.tables import Ids
from nslabels.threads import cores, map_ahead

Thumbnails = NDArray[np.uint8]  # (n, THUMBNAIL_SIDE**2)
Twins = dict[int, int]  # from an image to the held-out image that it is a near-copy of
Read = Callable[[Ids], list[File | Failure]]  # it is given ascending ids, and at least one

THUMBNAILS = "thumbnails"
SCAN = "near_copy_scan"

_OTHERS = f"split NOT IN ('val', 'test', '{GONE}')"
_READ = "width IS NOT NULL"
_NEAR_COPY = "excluded = 'near-copy'"
_WIDTH = THUMBNAIL_SIDE**2
_VERSION = b"nslabels.images_version"
_TASK = "Looking for near-copies"

# A pair is checked if its thumbnails correlate closely, or if no other held-out image comes near (Lowe's ratio test).
_CLOSE = 0.98
_MIN_CORRELATION = 0.5
_MAX_RATIO = 0.7
_MIN_IF_FAINT = 0.25  # a faint image's best match is checked from this correlation on
_UNCHECKED = 0.998  # the correlation that counts as a match when a file is not there to be checked
_MAX_THREADS = 16
_FILES_AT_ONCE = 32
_IMAGES_AT_ONCE = 8192
_PRODUCTS_AT_ONCE = 1 << 22


def find_near_copies(store: Store, reporter: Reporter) -> None:
    """Compare what has not been compared, and mark the near-copies. Call it when images or the held-out set change.

    Images that were registered unread wait until they are read.
    """
    images = Images(store)
    scan = _Scan.read(store)
    if images.stored is None or scan.version == images.version or not store.writable:
        return
    held_out = held_out_ids(images)
    if not len(held_out):
        return
    search = _Search(images, reporter, keep=True)
    others = images.ids(f"{_OTHERS} AND {_READ}")
    twins = search.run(scan, others, held_out)
    search.commit()
    if twins:
        mark_near_copies(store, np.array(list(twins)), np.array(list(twins.values())))
        _report(images, Images(store), reporter)
    # Files that could not be read are left out, so that they are tried again, unless they are known to have gone.
    missed = np.array(search.unreadable, np.int64)
    if len(missed):
        missed = np.setdiff1d(missed, images.ids(f"split = '{GONE}'"))
    others, held_out = (_runs(ids[~np.isin(ids, missed)]) for ids in (others, held_out))
    _Scan(0 if len(missed) else images.version, others, held_out, scan.table).write(store)


def held_out_ids(images: Images) -> Ids:
    """Return the val and test images, with those whose files have gone."""
    # Filtering by `split` itself would read that text for the whole pool.
    rows = images.read(["split", "last_split"], "NOT selectable")
    split = pc.if_else(pc.equal(rows["split"], GONE), rows["last_split"], rows["split"])
    ids: Ids = rows["id"].filter(pc.is_in(split, pa.array(HELD_OUT))).to_numpy()
    return ids


def keep_thumbnails(store: Store, ids: Ids, thumbnails: Thumbnails) -> None:
    """Store these images' thumbnails, but for any that another command has stored meanwhile."""
    uri = store.uri(THUMBNAILS)
    rows = pa.table({"id": ids, "grey": pa.FixedSizeListArray.from_arrays(thumbnails.ravel(), _WIDTH)})
    while True:
        table = tables.find(uri)
        new = rows if table is None else rows.filter(tables.ById(table).positions(ids) < 0)
        with suppress(tables.Conflict):
            if len(new):
                tables.append(uri, new, table)
            return


def unrecorded(images: Images, ids: Ids, reporter: Reporter, *, unread: bool = True) -> Twins:
    """Return the near-copies among these ascending ids that `find_near_copies` has not looked for. Nothing is written.

    Without `unread`, images that were registered unread are not looked at.
    """
    scan = _Scan.read(images.store)
    if scan.version == images.version:
        blocks = np.split(ids, range(tables.FRAGMENT_ROWS, len(ids), tables.FRAGMENT_ROWS))  # to bound memory
        ids = np.concatenate([some[~_within(some, scan.others)] for some in blocks])
    if not len(ids) or not len(held_out := held_out_ids(images)):
        return {}
    others = images.ids(_OTHERS if unread else f"{_OTHERS} AND {_READ}")
    return _Search(images, reporter, keep=False).run(scan, np.intersect1d(ids, others, assume_unique=True), held_out)


def copied_outside(images: Images, among: Ids, files: Reader, ids: Ids, reporter: Reporter) -> NDArray[np.bool_]:
    """Return which of `ids`, which `files` reads from outside the store, have a near-copy `among` its images."""
    first = images.count  # the outside files are numbered after the store's own
    inside = ImageReader(images)

    def read(some: Ids) -> list[File | Failure]:
        own = inside.read(some[some < first]) if some[0] < first else []
        outside = files.read(some[some >= first] - first) if some[-1] >= first else []
        return own + [replace(file, id=file.id + first) if isinstance(file, File) else file for file in outside]

    search = _Search(images, reporter, keep=False, read=read)
    twins = search.compare(among, search.held_out(ids + first))
    return np.isin(ids + first, list(twins.values()))


class TrainingReader(ImageReader):
    """Reads images to train on. One that was registered unread also fails if it turns out to be a near-copy."""

    def __init__(self, images: Images) -> None:
        super().__init__(images, training=True)
        self._search = _Search(images, Reporter(), keep=False)

    @cached_property
    def _held_out(self) -> "_HeldOut":
        return self._search.held_out(held_out_ids(self._search.images))

    def _screened(self, file: File | Failure) -> File | Failure:
        file = super()._screened(file)
        if isinstance(file, File) and len(self._held_out.ids):
            pairs = self._held_out.candidates(np.array([file.id]), _thumbnail(file)[None])
            if self._search.check(pairs):
                return Failure(file.path, "is a near-copy of a val or test image", file.id)
        return file


def _report(before: Images, after: Images, reporter: Reporter) -> None:
    new = np.setdiff1d(after.ids(_NEAR_COPY), before.ids(_NEAR_COPY))
    if len(new):
        labeled = len(np.intersect1d(new, before.labeled()["id"].to_numpy()))
        among = f", {labeled:,} of them labelled" if labeled else ""
        reporter.note(
            f"Kept out of training as near-copies of val or test images: {len(new):,}{among}, such as "
            f"{after.paths(new[:1])[0]}. `images.near_copy_of` pairs them, and "
            "`nslabels release PATH --from near-copy` clears a false match."
        )


@dataclass(frozen=True)
class _Scan:
    """What has been compared: each of `others` with each of `held_out`. Both are (n, 2) runs of ids: first, end."""

    version: int  # of the `images` table, if nothing in it is left to compare
    others: Ids
    held_out: Ids
    table: tables.Table | None

    @classmethod
    def read(cls, store: Store) -> "_Scan":
        table = tables.find(store.uri(SCAN))
        if table is None:
            return cls(0, np.empty((0, 2), np.int64), np.empty((0, 2), np.int64), None)
        rows = table.to_table()
        runs = np.column_stack([rows["first"], rows["end"]])
        held_out = rows["held_out"].to_numpy()
        return cls(int(table.schema.metadata[_VERSION]), runs[~held_out], runs[held_out], table)

    def write(self, store: Store) -> None:
        runs = np.concatenate([self.others, self.held_out])
        columns = {"first": runs[:, 0], "end": runs[:, 1], "held_out": np.arange(len(runs)) >= len(self.others)}
        with suppress(tables.Conflict):  # another command has just recorded its own scan, which is as true
            tables.replace(store.uri(SCAN), pa.table(columns, metadata={_VERSION: str(self.version)}), self.table)


def _runs(ids: Ids) -> Ids:
    """Return ascending ids as runs of consecutive ones."""
    return np.column_stack([ids[np.diff(ids, prepend=-2) != 1], ids[np.diff(ids, append=-2) != 1] + 1])


def _within(ids: Ids, runs: Ids) -> NDArray[np.bool_]:
    """Return which ids are in a run: those that come after an odd number of the runs' bounds."""
    return np.asarray(np.searchsorted(runs.ravel(), ids, side="right") % 2 == 1)


@dataclass(frozen=True)
class _Pair:
    image: int
    twin: int
    correlation: float


class _HeldOut:
    """The thumbnails of some held-out images, to be searched by brute force: that costs less than decoding does."""

    def __init__(self, ids: Ids, thumbnails: Thumbnails) -> None:
        self.ids = ids
        self._vectors = standardised(thumbnails)

    def candidates(self, ids: Ids, thumbnails: Thumbnails) -> list[_Pair]:
        """Return the pairs that are worth checking: for each image at most its two nearest, the nearest first."""
        pairs = []
        step = max(1, _PRODUCTS_AT_ONCE // max(1, len(self.ids)))
        for start in range(0, len(ids) if len(self.ids) else 0, step):
            correlations = standardised(thumbnails[start : start + step]) @ self._vectors.T
            rows = np.arange(len(correlations))
            first = correlations.argmax(1)
            best = correlations[rows, first]
            correlations[rows, first] = 0
            second = correlations.argmax(1)
            next_best = correlations[rows, second]
            stands_out = (best >= _MIN_CORRELATION) & (1 - best <= _MAX_RATIO * (1 - next_best))
            faint = is_faint(thumbnails[start : start + step]) & (best >= _MIN_IF_FAINT)
            for row in np.flatnonzero((best >= _CLOSE) | stands_out | faint):
                image = int(ids[start + row])
                pairs.append(_Pair(image, int(self.ids[first[row]]), best[row]))
                if next_best[row] >= _CLOSE:
                    pairs.append(_Pair(image, int(self.ids[second[row]]), next_best[row]))
        return pairs


class _Search:
    """One search of one version of the store. With `keep`, the thumbnails that it makes are stored."""

    def __init__(self, images: Images, reporter: Reporter, *, keep: bool, read: Read | None = None) -> None:
        self.images = images
        self._read = read or ImageReader(images).read
        self.unreadable: list[int] = []
        self._reporter = reporter
        self._keep = keep
        self._uri = images.store.uri(THUMBNAILS)
        self._buffer = RowBuffer[tuple[Ids, Thumbnails]]()
        self._workers = min(cores(), _MAX_THREADS)

    def run(self, scan: _Scan, others: Ids, held_out: Ids) -> Twins:
        """Compare `others` with `held_out`, but for the pairs that `scan` has covered."""
        old_held_out = _within(held_out, scan.held_out)
        # A copy of an image that is no longer held out may also be a copy of one that still is.
        released = old_held_out.sum() < np.diff(scan.held_out).sum()
        old = _within(others, scan.others) & (not released)
        twins: Twins = {}
        if not old.all() or not old_held_out.all():
            # Held-out images get their thumbnails even with nothing to compare, since their files may go.
            twins |= self.compare(others[~old], self.held_out(held_out))
        if not old_held_out.all() and old.any():
            self.commit()
            twins |= self.compare(others[old], self.held_out(held_out[~old_held_out]))
        return twins

    def held_out(self, ids: Ids) -> _HeldOut:
        parts = list(self._thumbnails(ids))
        found = np.concatenate([ids[:0], *(some for some, _ in parts)])
        return _HeldOut(found, np.concatenate([np.empty((0, _WIDTH), np.uint8), *(values for _, values in parts)]))

    def check(self, pairs: list[_Pair]) -> Twins:
        """Read the files of candidate pairs, and return the pairs that are the same picture."""
        if not pairs:
            return {}
        ids = np.unique([[pair.image, pair.twin] for pair in pairs])
        pictures = dict(zip(ids.tolist(), map(_picture, self._read(ids)), strict=True))
        twins: Twins = {}
        for pair in pairs:
            image = pictures[pair.image]
            twin = pictures[pair.twin]
            if pair.image in twins:
                continue
            if image is None or twin is None:
                same = pair.correlation >= _UNCHECKED
            else:  # the same bytes are a leak, which the store knows by their hash
                same = image.file.data != twin.file.data and is_same_picture(image, twin)
            if same:
                twins[pair.image] = pair.twin
        return twins

    def commit(self) -> None:
        """Store the thumbnails that are waiting."""
        if batches := self._buffer.take():
            keep_thumbnails(self.images.store, *map(np.concatenate, zip(*batches, strict=True)))

    def compare(self, ids: Ids, held_out: _HeldOut) -> Twins:
        twins: Twins = {}
        for some, thumbnails in self._thumbnails(ids):
            pairs = held_out.candidates(some, thumbnails)
            groups = (pairs[start : start + _FILES_AT_ONCE] for start in range(0, len(pairs), _FILES_AT_ONCE))
            for found in map_ahead(self.check, groups, self._workers):
                twins |= found
        return twins

    def _thumbnails(self, ids: Ids) -> Iterator[tuple[Ids, Thumbnails]]:
        """Yield the thumbnails of those images that have one or can be read."""
        table = tables.find(self._uri, width=_WIDTH)
        stored = None if table is None else tables.ById(table)
        for start in range(0, len(ids), _IMAGES_AT_ONCE):
            self._reporter.advance(_TASK, start, len(ids))
            missing = ids[start : start + _IMAGES_AT_ONCE]
            if stored is not None and (known := stored.positions(missing) >= 0).any():
                yield missing[known], tables.matrix(stored.take(missing[known], ["grey"])["grey"])
                missing = missing[~known]
            if made := self._make(missing):
                found = np.array(list(made)), np.stack(list(made.values()))
                if self._keep:
                    self._buffer.add(found, found[1].nbytes)
                if self._buffer.due:
                    self.commit()
                yield found
        if len(ids):
            self._reporter.advance(_TASK, len(ids), len(ids))

    def _make(self, ids: Ids) -> dict[int, NDArray[np.uint8]]:
        def make(start: int) -> dict[int, NDArray[np.uint8]]:
            files = self._read(ids[start : start + _FILES_AT_ONCE])
            return {file.id: _thumbnail(file) for file in files if isinstance(file, File)}

        with closing(map_ahead(make, range(0, len(ids), _FILES_AT_ONCE), self._workers)) as parts:
            made = {image: values for part in parts for image, values in part.items()}
        self.unreadable += [image for image in ids.tolist() if image not in made]
        return made


def _thumbnail(file: File) -> NDArray[np.uint8]:
    return thumbnail(file.data, (file.width, file.height), file.whites)


def _picture(file: File | Failure) -> Picture | None:
    with suppress(BadImage):
        return Picture.of(file) if isinstance(file, File) else None
    return None
