"""`gc`: reclaiming the space of unfinished work, of old table versions, and of what the user names."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial

import pyarrow as pa

from nslabels import fs
from nslabels.errors import counted, listing, require
from nslabels.io.decode import content_hash
from nslabels.maintenance import jobs
from nslabels.maintenance.expected import (
    NAMED_BY_RECORD,
    PRIMARY,
    blob_tables,
    expected_tables,
    lacks_last_commit,
    standing_tables,
)
from nslabels.notebook import NotebookDisplay
from nslabels.options.maintenance import GcOptions
from nslabels.store import Store, crops, embeddings, features, inventory, model_files, tables
from nslabels.store.features import Features
from nslabels.store.images import Images
from nslabels.store.records import Claim, Iteration, Manifest, Model, Record, Run

_BLOBS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class Collected(NotebookDisplay):
    """What `gc` removed, or would remove."""

    removed: bool  # False if it only says what it would remove
    items: pa.Table  # what, bytes
    bytes: int
    kept: list[str]  # what was spared, and why


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class _Garbage:
    what: str
    bytes: int
    delete: Callable[[], object]
    record: Callable[[], object] = _nothing  # tells the catalogue that it has gone
    check: Callable[[], object] = _nothing  # raises if, by the catalogue, it has come into use since the survey


def gc(options: GcOptions) -> Collected:
    """Reclaim space. Without `yes`, only say what would go."""
    store = Store.open(options.store)
    if options.yes:
        fs.require_writable(store.path)
    with jobs.watch(store.path) as busy:
        survey = _Survey(store, options.idle, busy=busy)
        garbage = survey.find(options)
        if options.yes:
            _remove(store, garbage)
    rows = [{"what": each.what, "bytes": each.bytes} for each in garbage]
    return Collected(
        removed=options.yes,
        items=pa.Table.from_pylist(rows, pa.schema({"what": pa.string(), "bytes": pa.int64()})),
        bytes=sum(each.bytes for each in garbage),
        kept=survey.kept,
    )


def _remove(store: Store, garbage: list[_Garbage]) -> None:
    """Record each removal before deleting its files, so that nothing is ever half there.

    A full disk has no room for a record, so then the files go first. If that is cut short, the same `gc` finishes it.
    """
    for done, each in enumerate(garbage):
        try:
            each.record()
        except OSError as error:
            if not fs.is_full_disk(error):
                raise
            store.catalog.refresh()
            for other in garbage[done:]:
                other.check()
                other.delete()
            for other in garbage[done:]:
                other.record()
            return
        each.delete()


class _Survey:
    """Finds the garbage in one listing of the store. A folder is taken at most once."""

    def __init__(self, store: Store, idle_minutes: float, *, busy: bool) -> None:
        self.kept: list[str] = []
        self._store = store
        self._busy = busy
        self._idle_minutes = idle_minutes
        self._idle_since = time.time() - 60 * idle_minutes
        self._recent: list[str] = []
        self._folders: dict[str, list[fs.Item]] = defaultdict(list)
        for item in fs.items(store.path):
            if found := re.match(r"((models|checkpoints)/)?[^/]+(?=/)", item.name):
                self._folders[found[0]].append(item)
        store.catalog.refresh()  # so that it is no older than the listing

    def find(self, options: GcOptions) -> list[_Garbage]:
        store = self._store
        versions: dict[str, set[int | None]] = defaultdict(set)
        for expected in expected_tables(store):
            versions[expected.table].add(expected.version)
        for name in PRIMARY:
            require(
                name not in versions or tables.find(store.uri(name)),
                f"{store.uri(name)} is missing, and without it `gc` can't tell what is in use. Nothing was removed. "
                "Restore it; `nslabels verify` lists all that is damaged.",
            )

        garbage = list(self._named(options.iterations, with_manifests=options.manifests))
        if self._busy:
            self.kept.append("all else: another command is writing to the store. Run `gc` again when it has ended.")
            return garbage
        if options.crops:
            garbage += self._crops()
        if options.features:
            garbage += self._features()
        if behind := [name for name in PRIMARY if lacks_last_commit(store, name)]:
            self.kept.append(f"all else: {store.uri(behind[0])} lacks its last commit, which may have used any of it.")
            return garbage
        garbage += self._unfinished()
        garbage += self._unused_tables(set(versions))
        garbage += self._lost_caches()
        garbage += self._old_versions(versions)
        if self._recent:
            self.kept.append(
                f"{listing(self._recent)}: changed in the last {self._idle_minutes:g} minutes, "
                "and so may yet be resumed. --idle 0 takes them."
            )
        return garbage

    def _named(self, numbers: Sequence[int], *, with_manifests: bool) -> Iterator[_Garbage]:
        store = self._store
        trained_on = {number for model in store.catalog.all(Model) for number in model.manifests}
        resumable = any(name.startswith("checkpoints/") for name in self._folders)
        resumable |= any(not run.verdict for run in store.catalog.all(Run)[-1:])
        for iteration in [store.iteration(number) for number in dict.fromkeys(numbers)]:
            what = f"iteration {iteration.number}"
            users = _manifests_of(store, iteration)
            if users and not with_manifests:
                needing = listing(user.number for user in users)
                self.kept.append(f"{what}: manifest {needing} needs it. --manifests gives that up too.")
            elif self._busy and (users or self._may_be_read(iteration)):
                self.kept.append(f"{what}: a command that is running may be reading it.")
            else:
                # `eval` leaves out what a model has trained on, or will have once resumed, so it needs those ids.
                for manifest in users:
                    yield self._manifest(manifest, keep_ids=manifest.number in trained_on or resumable)
                yield self._iteration(what, iteration, users)

    def _may_be_read(self, iteration: Iteration) -> bool:
        """Return whether a running command would read this by default: to select, to look back on, or for distances."""
        store = self._store
        complete = store.complete_iterations()
        unfinished = [each for each in store.catalog.all(Iteration) if not each.complete and not each.removed]
        looked_back_on = iteration.number in [each.previous for each in [complete[-1], *unfinished]]
        last_with_distances = [iteration] == [each for each in complete if each.distances][-1:]
        return iteration == complete[-1] or looked_back_on or last_with_distances

    def _crops(self) -> Iterator[_Garbage]:
        for name in standing_tables(self._store):
            if name.startswith(crops.PREFIX):
                yield self._take(f"{name}.lance", [f"{name}.lance"])

    def _features(self) -> Iterator[_Garbage]:
        for record in self._store.catalog.all(Features):
            if record.table:
                garbage = self._take(f"features of {record.backbone}", [f"{record.table}.lance"])
                yield replace(garbage, record=partial(features.forget, self._store, record))

    def _unfinished(self) -> Iterator[_Garbage]:
        catalog = self._store.catalog
        for iteration in catalog.all(Iteration):
            what = f"unfinished iteration {iteration.number}"
            if not iteration.complete and not iteration.removed and self._is_idle(what, _folders(iteration), iteration):
                yield self._iteration(what, iteration, [])
        for claim in catalog.all(Claim):
            what = f"unfinished model {claim.name}"
            folders = [f"models/{claim.name}"]
            if claim.job and not catalog.find(Model, claim.name) and self._is_idle(what, folders, claim):
                garbage = self._take(what, folders)
                yield replace(garbage, delete=_nothing, record=partial(self._free_name, claim.name, garbage.delete))
        for folder in [name for name in self._folders if name.startswith("checkpoints/")]:
            if self._is_idle(what := f"unfinished training {folder}", [folder]):
                yield self._take(what, [folder])

    def _free_name(self, name: str, delete: Callable[[], object]) -> None:
        """Delete an unfinished model's files, and only then let another command take its name."""
        self._store.catalog.refresh()
        if not self._store.catalog.find(Model, name):
            delete()
            model_files.release_name(self._store, name)

    def _unused_tables(self, expected: set[str]) -> Iterator[_Garbage]:
        """Yield the tables that were written and never recorded, or whose removal was cut short."""
        iterations = self._store.catalog.all(Iteration)
        used = {f"{name}.lance" for name in [*expected, *blob_tables(self._images)]}
        used |= {folder for iteration in iterations if not iteration.removed for folder in _folders(iteration)}
        removed = {folder for iteration in iterations if iteration.removed for folder in _folders(iteration)}
        for folder in [name for name in self._folders if name.endswith(".lance") and name not in used]:
            name = folder.removesuffix(".lance")
            # A user's own table may well be called labels_9.
            ours = folder in removed if name.startswith(("labels", "embeddings")) else NAMED_BY_RECORD.fullmatch(name)
            if not ours or not self._is_idle(what := f"unused table {folder}", [folder]):
                continue
            if name.startswith("blobs") and (count := self._count_only_copies(name)):
                self._folders.pop(folder)
                self.kept.append(
                    f"{what}: it may be the only copy of {counted(count, 'image')}, from an `add` that did not finish. "
                    "It goes once they have been added again."
                )
            else:
                yield self._take(what, [folder])

    def _count_only_copies(self, name: str) -> int:
        """Return how many images in an unused blobs table the store does not keep elsewhere."""
        table = tables.find(self._store.uri(name))
        if table is None:
            return 0
        stored = set(self._images.read(["hash"], "blobs IS NOT NULL")["hash"].to_pylist())
        batches = table.to_batches(["data"], batch_size=_BLOBS_AT_ONCE)
        return sum(content_hash(data) not in stored for batch in batches for data in batch["data"].to_pylist())

    def _lost_caches(self) -> Iterator[_Garbage]:
        """Yield the records of lost tables that the store can do without, so that `verify` stops reporting them."""
        store = self._store
        for name in standing_tables(store):
            if not fs.is_folder(store.uri(name)):
                yield self._take(f"the record of the lost table {name}.lance", [f"{name}.lance"])
        for record in store.catalog.all(Features):
            if record.table and not fs.is_folder(store.uri(record.table)):
                garbage = self._take(f"the record of the lost features of {record.backbone}", [])
                yield replace(garbage, record=partial(features.forget, store, record))

    def _old_versions(self, expected: dict[str, set[int | None]]) -> Iterator[_Garbage]:
        """Yield the versions that neither a record nor a tag names, and data files that were never committed."""
        labels = [each.table for each in self._store.catalog.all(Iteration) if not each.removed]
        for name in sorted({*expected, *labels, *blob_tables(self._images)}):
            folder = f"{name}.lance"
            uri = self._store.uri(name)
            if folder not in self._folders or (table := tables.find(uri)) is None:
                continue
            present = {each["version"] for each in table.versions()}
            kept = {table.version, *(tag["version"] for tag in table.tags.list().values())}
            kept |= {version for version in expected.get(name, ()) if version}
            if kept - present:
                self.kept.append(f"old versions of {folder}: it lacks one that is in use. `nslabels verify` has more.")
                continue
            needed = {f"{folder}/data/{file}" for version in kept for file in tables.digests(tables.get(uri, version))}
            data = [file for file in self._folders[folder] if file.name.startswith(f"{folder}/data/")]
            spare = [file for file in data if file.name not in needed]
            old = sorted(version for version in present - kept if version < table.version)
            if (spare or old) and self._is_idle(what := f"old versions of {folder}", [folder]):
                yield _Garbage(what, sum(file.size for file in spare), partial(self._trim, uri, old, spare))

    def _trim(self, uri: str, versions: list[int], spare: list[fs.Item]) -> None:
        """Remove `versions`, and those `spare` files that are still spare: a writer may have come since."""
        if versions:
            tables.get(uri).cleanup_old_versions(timedelta(0), versions=versions, error_if_tagged_old_versions=False)
        table = tables.get(uri)
        needed = {file for each in table.versions() for file in tables.digests(table.checkout_version(each["version"]))}
        for file in spare:
            if file.name.rpartition("/")[2] not in needed:
                fs.remove_file(f"{self._store.path}/{file.name}")

    @cached_property
    def _images(self) -> Images:
        return Images(self._store)

    def _is_idle(self, what: str, folders: list[str], record: Record | None = None) -> bool:
        times = [file.mtime_ns / 1e9 for folder in folders for file in self._folders.get(folder, [])]
        if record:
            times.append(datetime.fromisoformat(record.created).timestamp())
        idle = max(times) <= self._idle_since
        if not idle:
            self._recent.append(what)
        return idle

    def _take(self, what: str, folders: list[str]) -> _Garbage:
        path = self._store.path

        def delete() -> None:
            for folder in folders:
                inventory.forget_table(path, folder.removesuffix(".lance"))
                fs.remove(f"{path}/{folder}")

        return _Garbage(what, sum(file.size for folder in folders for file in self._folders.pop(folder, [])), delete)

    def _manifest(self, manifest: Manifest, *, keep_ids: bool) -> _Garbage:
        what = f"manifest {manifest.number}"
        garbage = (
            self._take(f"{what}, but for its ids", []) if keep_ids else self._take(what, [f"{manifest.table}.lance"])
        )
        check = partial(self._require_unchanged, what, manifest)
        return self._recorded(garbage, check, replace(manifest, removed=True, has_ids=keep_ids))

    def _iteration(self, what: str, iteration: Iteration, given_up: list[Manifest]) -> _Garbage:
        def check() -> None:
            self._require_unchanged(what, iteration)
            new = [manifest for manifest in _manifests_of(self._store, iteration) if manifest not in given_up]
            require(not new, f"A manifest has just been made from {what}. Run `gc` again.")

        return self._recorded(self._take(what, _folders(iteration)), check, replace(iteration, removed=True))

    def _require_unchanged(self, what: str, record: Record) -> None:
        require(
            self._store.catalog.get(type(record), record.key) == record, f"{what} has just changed. Run `gc` again."
        )

    def _recorded(self, garbage: _Garbage, check: Callable[[], None], after: Record) -> _Garbage:
        """Return garbage whose removal puts the record `after` in the catalogue, provided that `check` passes."""

        def checked() -> Record:
            check()
            return after

        def record() -> None:
            self._store.upgrade()
            self._store.catalog.put(checked)

        return replace(garbage, record=record, check=check)


def _manifests_of(store: Store, iteration: Iteration) -> list[Manifest]:
    return [manifest for manifest in store.kept_manifests() if manifest.iteration == iteration.number]


def _folders(iteration: Iteration) -> list[str]:
    return [f"{iteration.table}.lance", f"{embeddings.table_name(iteration)}.lance"]
