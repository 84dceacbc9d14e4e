"""`verify`: whether the store still holds what it recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.errors import counted, first_line, listing
from nslabels.maintenance.expected import PRIMARY, blob_tables, expected_tables, lacks_last_commit
from nslabels.notebook import NotebookDisplay
from nslabels.options.maintenance import VerifyOptions
from nslabels.progress import Reporter
from nslabels.store import Store, decisions, labels, location_of, manifests, model_files, tables
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, Images
from nslabels.store.reader import ImageReader
from nslabels.store.records import Iteration, Manifest, Model
from nslabels.threads import cores, map_ahead

_IMAGES_AT_ONCE = 256
_ROWS_AT_ONCE = 4096
Problems = Iterator[str]


@dataclass(frozen=True, kw_only=True)
class Verified(NotebookDisplay):
    """What `verify` checked, and what it found damaged."""

    ok: bool
    checked: dict[str, int]  # how many files, iterations, manifests, models and images
    problems: pa.Table  # what, problem
    notes: list[str]


def verify(options: VerifyOptions) -> Verified:
    """Check every table, manifest and model. Damage is returned, not raised, and nothing is changed."""
    place = location_of(options.store)
    verifier = _Verifier(Reporter(options.progress))
    # The catalogue says what else there should be, so it is trusted only once it has been checked.
    if fs.is_folder(f"{place}/images.lance") or tables.find(f"{place}/catalog.lance"):
        verifier.check_table("catalog", f"{place}/catalog.lance")
    if not verifier.problems:
        verifier.check_store(Store.open(options.store), with_images=options.images)
    if verifier.without_digest:
        verifier.reporter.note(
            f"{counted(verifier.without_digest, 'file', 'have')} no digest, being from format 1 or from "
            "another program. They were "
            "read through, and iterations' ids and manifests' rows were checked, but other damage can go unseen."
        )
    return Verified(
        ok=not verifier.problems,
        checked=verifier.counts | {"files": len(verifier.files)},
        problems=pa.Table.from_pylist(verifier.problems, pa.schema({"what": pa.string(), "problem": pa.string()})),
        notes=verifier.reporter.notes,
    )


class _Verifier:
    """Collects problems. Each file is read once, and each lost table is reported once."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.problems: list[dict[str, str]] = []
        self.files: set[str] = set()
        self.without_digest = 0
        self.counts = dict.fromkeys(["iterations", "manifests", "models", "images"], 0)
        self._missing: set[str] = set()

    def check_store(self, store: Store, *, with_images: bool) -> None:
        for expected in dict.fromkeys(expected_tables(store)):
            self.check_table(expected.what, store.uri(expected.table), expected.version)
        self._check_if_sound("images", partial(self._blobs, store))
        if self._is_sound("images"):
            self._check_if_sound("decisions", partial(self._decisions, store))
        for name in PRIMARY:
            if self._is_sound(name) and lacks_last_commit(store, name):
                self.reporter.note(
                    f"{store.uri(name)} lacks its last commit. After a power cut that is harmless, since the commit "
                    "was never reported done. If this store is a copy, copy that table again."
                )
        for iteration in store.complete_iterations():
            self._check_if_sound(f"iteration {iteration.number}", partial(_iteration, store, iteration))
            self.counts["iterations"] += 1
        for manifest in store.catalog.all(Manifest):
            if manifest.has_ids:
                self._check_if_sound(f"manifest {manifest.number}", partial(_manifest, store, manifest))
                self.counts["manifests"] += 1
        for model in store.catalog.all(Model):
            self._check(f"model {model.name}", partial(_model, store, model))
            self.counts["models"] += 1
        if unfinished := [each for each in store.catalog.all(Iteration) if not each.complete and not each.removed]:
            numbers = listing(iteration.number for iteration in unfinished)
            self.reporter.note(f"Unfinished, and so not in use: iteration {numbers}.")
            for iteration in unfinished:
                self._check(f"iteration {iteration.number}", partial(self._if_committed, store.uri(iteration.table)))
        if with_images:
            self._check_if_sound("images", partial(self._image_files, store))

    def check_table(self, what: str, uri: str, version: int | None = None) -> None:
        self._check(what, partial(self._table, uri, version))

    def _is_sound(self, what: str) -> bool:
        return all(problem["what"] != what for problem in self.problems)

    def _check_if_sound(self, what: str, problems: Callable[[], Problems]) -> None:
        """Check something's contents, unless its files are already known to be damaged."""
        if self._is_sound(what):
            self._check(what, problems)

    def _check(self, what: str, problems: Callable[[], Problems]) -> None:
        try:
            found = list(problems())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a damaged file raises any kind, and a panic in Lance is no Exception
            found = [f"can't be read: {first_line(error)}"]
        self.problems += [{"what": what, "problem": problem} for problem in found]

    def _table(self, uri: str, version: int | None) -> Problems:
        if uri in self._missing:
            return
        table = tables.find(uri)
        if table is None:
            self._missing.add(uri)
            yield f"{uri} is missing"
            return
        if version is not None:
            table = tables.get(uri, version)
        without_digest = 0
        files = {f"data/{name}": digest for name, digest in tables.digests(table).items()}
        for name, digest in (files | tables.deletion_digests(table)).items():
            if (path := f"{uri}/{name}") not in self.files:
                self.files.add(path)
                without_digest += digest is None
                if not fs.is_file(path):
                    yield f"{path} is missing"
                elif digest and fs.digest(path) != digest:
                    yield f"{path} has changed"
        if without_digest:
            self.without_digest += without_digest
            for _ in table.to_batches(batch_size=_ROWS_AT_ONCE):
                pass

    def _if_committed(self, uri: str) -> Problems:
        if tables.find(uri):
            yield from self._table(uri, None)

    def _blobs(self, store: Store) -> Problems:
        for name in blob_tables(Images(store)):
            yield from self._table(store.uri(name), None)

    def _decisions(self, store: Store) -> Problems:
        images = Images(store)
        if images.log.batch:
            yield from self._table(store.uri("decisions"), None)
            if store.uri("decisions") not in self._missing:
                decisions.open_log(images)

    def _image_files(self, store: Store) -> Problems:
        images = Images(store)
        ids = images.ids(f"split <> '{GONE}'")
        if not len(ids):
            return
        chunks = np.array_split(ids, len(ids) // _IMAGES_AT_ONCE + 1)
        for files in map_ahead(ImageReader(images).read, chunks, min(cores(), 16)):
            yield from (f"{file.path} {file.reason}" for file in files if isinstance(file, Failure))
            self.counts["images"] += len(files)
            self.reporter.advance("Checking", self.counts["images"], len(ids))


def _iteration(store: Store, iteration: Iteration) -> Problems:
    table = labels.open_labels(store, iteration)
    if table.count_rows() != iteration.images or labels.id_digest(table) != iteration.id_digest:
        yield f"it does not have the {counted(iteration.images, 'image')} that were recorded"
    elif not tables.ById(table).distinct:
        yield "it has an image twice"


def _manifest(store: Store, manifest: Manifest) -> Problems:
    if manifests.digest_of(manifests.open_manifest(store, manifest)) != manifest.digest:
        yield "its rows have changed"


def _model(store: Store, model: Model) -> Problems:
    folder = store.model_folder(model.name)
    for name in model_files.damaged(folder, model):
        yield f"{folder}/{name} is missing or has changed"
    for number in model.manifests:
        if not store.catalog.get(Manifest, number).has_ids:
            yield f"the ids of manifest {number}, which it trained on, have been removed"
