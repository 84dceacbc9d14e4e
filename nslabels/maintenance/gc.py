"""`gc`: reclaiming the space of unfinished work, of old table versions, and of what the user names."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from nslabels import fs
from nslabels.errors import listing, require
from nslabels.notebook import NotebookDisplay
from nslabels.options.maintenance import GcOptions
from nslabels.store import Store, embeddings, model_files, tables
from nslabels.store.crops import PREFIX
from nslabels.store.images import Images
from nslabels.store.records import Claim, Iteration, Manifest, Model, Record, Run

_OURS = re.compile(r"(catalog|images|failures|(labels|embeddings)_\d+|(manifest|blobs|answers|crops)_\w+)\.lance")


@dataclass(frozen=True, kw_only=True)
class Collected(NotebookDisplay):
    removed: bool  # False if it only says what it would remove
    items: pa.Table  # what, bytes
    bytes: int
    kept: list[str]  # what was spared, and why


@dataclass(frozen=True)
class _Item:
    what: str
    bytes: int
    remove: Callable[[], object]


def gc(options: GcOptions) -> Collected:
    """Reclaim space. Without `yes`, only say what would go. No model or image is ever removed."""
    require(
        options.iterations or not options.manifests, "--manifests goes with the numbers of the iterations to remove."
    )
    survey = _Survey(Store.open(options.store), options.idle)
    items = [*survey.named(options.iterations, options.manifests), *(survey.crops() if options.crops else ())]
    items += [*survey.unfinished(), *survey.leftovers(), *survey.old_versions()]
    if options.yes and items:
        survey.store.upgrade()
        for item in items:
            item.remove()
    if survey.recent:
        survey.kept.append(
            f"{listing(survey.recent)}: changed in the last {options.idle:g} minutes, "
            "and so maybe in use. --idle 0 takes them."
        )
    rows = [{"what": item.what, "bytes": item.bytes} for item in items]
    table = pa.Table.from_pylist(rows, pa.schema({"what": pa.string(), "bytes": pa.int64()}))
    return Collected(removed=options.yes, items=table, bytes=sum(item.bytes for item in items), kept=survey.kept)


class _Survey:
    """Call its methods in order: each leaves out the folders that an earlier one has taken."""

    def __init__(self, store: Store, idle: float) -> None:
        self.store, self._since = store, time.time() - 60 * idle
        self._folders: dict[str, list[fs.Item]] = defaultdict(list)
        for item in fs.items(store.path):
            if found := re.match(r"((models|checkpoints)/)?[^/]+(?=/)", item.name):
                self._folders[found[0]].append(item)
        store.catalog.refresh()  # so that it is no older than the listing
        self.kept: list[str] = []
        self.recent: list[str] = []

    def named(self, numbers: Sequence[int], with_manifests: bool) -> Iterator[_Item]:
        store = self.store
        trained_on = {number for model in store.catalog.all(Model) for number in model.manifests}
        in_training = any(name.startswith("checkpoints/") for name in self._folders)
        in_training |= any(not run.verdict for run in store.catalog.all(Run)[-1:])
        for iteration in [store.iteration(number) for number in dict.fromkeys(numbers)]:
            users = [manifest for manifest in store.kept_manifests() if manifest.iteration == iteration.number]
            if users and not with_manifests:
                self.kept.append(
                    f"iteration {iteration.number}: manifest {listing(user.number for user in users)} needs it. "
                    "--manifests gives that up too."
                )
                continue
            for manifest in users:
                # `eval` leaves out what a model has trained on, or is training on, so it needs the ids.
                ids = manifest.number in trained_on or in_training
                what = f"manifest {manifest.number}" + ", but for its ids" * ids
                yield self._take(what, [f"{manifest.table}.lance"] * (not ids), manifest, has_ids=ids)
            yield self._take(f"iteration {iteration.number}", _tables_of(iteration), iteration)

    def crops(self) -> Iterator[_Item]:
        for folder in [name for name in self._folders if re.fullmatch(rf"{PREFIX}[0-9a-f]{{16}}\.lance", name)]:
            yield self._take(folder, [folder])

    def unfinished(self) -> Iterator[_Item]:
        catalog = self.store.catalog
        for iteration in catalog.all(Iteration):
            what, folders = f"unfinished iteration {iteration.number}", _tables_of(iteration)
            if not iteration.complete and not iteration.removed and self._is_idle(what, folders, iteration):
                yield self._take(what, folders, iteration)
        for claim in catalog.all(Claim):
            what, folders = f"unfinished model {claim.name}", [f"models/{claim.name}"]
            if claim.job and not catalog.find(Model, claim.name) and self._is_idle(what, folders, claim):
                files = self._take(what, folders)
                yield replace(files, remove=partial(self._free, files, claim.name))
        for folder in [name for name in self._folders if name.startswith("checkpoints/")]:
            if self._is_idle(what := f"unfinished training {folder}", [folder]):
                yield self._take(what, [folder])

    def leftovers(self) -> Iterator[_Item]:
        """Tables that were written and never recorded, or whose removal was cut short."""
        catalog, blobs = self.store.catalog, Images(self.store).read(["blobs"], "blobs IS NOT NULL")["blobs"]
        used = {f"{name}.lance" for name in blobs.unique().to_pylist()}
        used |= {f"{manifest.table}.lance" for manifest in catalog.all(Manifest) if manifest.has_ids}
        used |= {
            name for iteration in catalog.all(Iteration) if not iteration.removed for name in _tables_of(iteration)
        }
        ours = re.compile(r"((labels|embeddings)_\d+|(manifest|blobs)_[0-9a-f]{12})\.lance")
        recorded = {name for iteration in catalog.all(Iteration) for name in _tables_of(iteration)}
        for folder in [name for name in self._folders if ours.fullmatch(name) and name not in used]:
            known = folder in recorded or folder.startswith(("manifest", "blobs"))
            if known and self._is_idle(what := f"unused table {folder}", [folder]):
                yield self._take(what, [folder])

    def old_versions(self) -> Iterator[_Item]:
        """Versions that no record pins, and data files that were never committed."""
        for folder, files in list(self._folders.items()):
            uri = f"{self.store.path}/{folder}"
            if not _OURS.fullmatch(folder) or (table := tables.find(uri)) is None:
                continue
            versions = {table.version, *(tag["version"] for tag in table.tags.list().values())}
            needed = {name for version in versions for name in tables.digests(tables.get(uri, version))}
            data = [file for file in files if file.name.startswith(f"{folder}/data/")]
            spare = [file for file in data if file.name.rpartition("/")[2] not in needed]
            what = f"old versions of {folder}"
            if (spare or len(table.versions()) > len(versions)) and self._is_idle(what, [folder]):
                yield _Item(what, sum(file.size for file in spare), partial(self._trim, table, spare))

    def _trim(self, table: tables.Table, spare: list[fs.Item]) -> None:
        """Only files that were spare in the listing go: a writer may have begun others since."""
        old = [each["version"] for each in table.versions() if each["version"] < table.version]
        if old:
            table.cleanup_old_versions(timedelta(0), versions=old, error_if_tagged_old_versions=False)
        newest = tables.get(table.uri)
        versions = {each["version"] for each in newest.versions()}
        needed = {name for version in versions for name in tables.digests(newest.checkout_version(version))}
        for file in spare:
            if file.name.rpartition("/")[2] not in needed:
                fs.remove_file(f"{self.store.path}/{file.name}")

    def _is_idle(self, what: str, folders: list[str], record: Record | None = None) -> bool:
        times = [file.mtime_ns / 1e9 for folder in folders for file in self._folders.get(folder, [])]
        times += [datetime.fromisoformat(record.created).timestamp()] if record else []
        if max(times) > self._since:
            self.recent.append(what)
        return max(times) <= self._since

    def _take(self, what: str, folders: list[str], record: Any = None, **changes: bool) -> _Item:
        """The record goes first, so that nothing is ever half there."""
        size = sum(file.size for folder in folders for file in self._folders.pop(folder, []))
        catalog = self.store.catalog

        def marked() -> Any:
            require(catalog.get(type(record), record.key) == record, f"{what} has just changed. Run `gc` again.")
            if isinstance(record, Iteration):
                users = [manifest for manifest in self.store.kept_manifests() if manifest.iteration == record.number]
                require(not users, f"A manifest has just been made from {what}. Run `gc` again.")
            return replace(record, removed=True, **changes)

        def remove() -> None:
            if record:
                catalog.put(marked)
            for folder in folders:
                fs.remove(f"{self.store.path}/{folder}")

        return _Item(what, size, remove)

    def _free(self, files: _Item, name: str) -> None:
        self.store.catalog.refresh()
        if not self.store.catalog.find(Model, name):
            files.remove()
            model_files.release(self.store, name)


def _tables_of(iteration: Iteration) -> list[str]:
    return [f"{iteration.table}.lance", f"{embeddings.table_name(iteration)}.lance"]
