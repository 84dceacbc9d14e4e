"""`verify`: whether the store still holds what it recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from nslabels import fs
from nslabels.errors import first_line, listing
from nslabels.notebook import NotebookDisplay
from nslabels.options.maintenance import VerifyOptions
from nslabels.progress import Reporter
from nslabels.store import Store, crops, embeddings, labels, location_of, manifests, model_files, tables
from nslabels.store.failures import Failure
from nslabels.store.images import GONE, Images
from nslabels.store.reader import ImageReader
from nslabels.store.records import Iteration, Manifest, Model
from nslabels.threads import cores, map_ahead

_IMAGES_AT_ONCE = 256
Problems = Iterator[str]


@dataclass(frozen=True, kw_only=True)
class Verified(NotebookDisplay):
    ok: bool
    checked: dict[str, int]  # how many files, iterations, manifests, models and images
    problems: pa.Table  # what, problem
    notes: list[str]


def verify(options: VerifyOptions) -> Verified:
    """Check the digests of every table, manifest and model. Damage is returned, not raised, and nothing is changed."""
    audit = _Audit(Reporter(options.progress))
    # The catalogue says what else there should be, so it is trusted only once it has been checked.
    catalog = f"{location_of(options.store)}/catalog.lance"
    audit.check("catalog", lambda: audit.table(catalog, None) if tables.find(catalog) else iter(()))
    if not audit.problems:
        audit.everything(Store.open(options.store), options.images)
    if audit.unrecorded:
        audit.reporter.note(
            f"{audit.unrecorded:,} files have no digest, being from format 1 or from another program. They were read "
            "through, and iterations' ids and manifests' rows were checked, but other damage in them can go unseen."
        )
    return Verified(
        ok=not audit.problems,
        checked=audit.counts | {"files": len(audit.seen)},
        problems=pa.Table.from_pylist(audit.problems, pa.schema({"what": pa.string(), "problem": pa.string()})),
        notes=audit.reporter.notes,
    )


class _Audit:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.unrecorded = reporter, 0
        self.problems: list[dict[str, str]] = []
        self.seen: set[str] = set()
        self.counts = dict.fromkeys(["iterations", "manifests", "models", "images"], 0)

    def check(self, what: str, problems: Callable[[], Problems]) -> None:
        try:
            found = list(problems())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a damaged file raises any kind, and a panic in Lance is no Exception
            found = [f"can't be read: {first_line(error)}"]
        self.problems += [{"what": what, "problem": problem} for problem in found]

    def everything(self, store: Store, with_images: bool) -> None:
        iterations, models = store.complete_iterations(), store.catalog.all(Model)
        selections = [manifest for manifest in store.catalog.all(Manifest) if manifest.has_ids]
        pinned = {record.images_version for record in (*iterations, *selections, *models)}  # type: ignore[attr-defined]
        for version in [*sorted(pinned), *([None] if fs.is_folder(store.uri("images")) else [])]:
            self.check("images", partial(self._images_table, store, version))
        for name in fs.children(store.path):
            if name.startswith(("answers_", "failures", crops.PREFIX)):
                self.check(name, partial(self._if_committed, f"{store.path}/{name}"))
        for iteration in iterations:
            self.check(f"iteration {iteration.number}", partial(self._iteration, store, iteration))
        for manifest in selections:
            self.check(f"manifest {manifest.number}", partial(self._manifest, store, manifest))
        for model in models:
            self.check(f"model {model.name}", partial(self._model, store, model))
        self.counts |= {"iterations": len(iterations), "manifests": len(selections), "models": len(models)}
        if waiting := [other for other in store.catalog.all(Iteration) if not other.complete and not other.removed]:
            self.reporter.note(f"Unfinished, and so not in use: iteration {listing(each.number for each in waiting)}.")
            for iteration in waiting:
                self.check(f"iteration {iteration.number}", partial(self._if_committed, store.uri(iteration.table)))
        if with_images:
            self.check("images", partial(self._image_files, store))

    def table(self, uri: str, version: int | None) -> Problems:
        table, unrecorded = tables.get(uri, version), 0
        for name, wanted in tables.digests(table).items():
            if (path := f"{uri}/data/{name}") not in self.seen:
                self.seen.add(path)
                unrecorded += wanted is None
                if not fs.is_file(path):
                    yield f"{path} is missing"
                elif wanted and fs.digest(path) != wanted:
                    yield f"{path} has changed"
        for _ in table.to_batches(batch_size=_IMAGES_AT_ONCE * 16) if unrecorded else ():
            pass
        self.unrecorded += unrecorded

    def _if_committed(self, uri: str) -> Problems:
        return self.table(uri, None) if tables.find(uri) else iter(())

    def _images_table(self, store: Store, version: int | None) -> Problems:
        damage = list(self.table(store.uri("images"), version) if version else self._if_committed(store.uri("images")))
        yield from damage
        if version is None and not damage:
            for name in Images(store).read(["blobs"], "blobs IS NOT NULL")["blobs"].unique().to_pylist():
                yield from self.table(store.uri(name), None)

    def _iteration(self, store: Store, iteration: Iteration) -> Problems:
        if damage := list(self.table(store.uri(iteration.table), iteration.version)):
            yield from damage
            return
        table = labels.open_labels(store, iteration)
        if table.count_rows() != iteration.images or labels.id_digest(table) != iteration.id_digest:
            yield f"it does not have the {iteration.images:,} images that were recorded"
        elif not tables.ById(table).distinct:
            yield "it has an image twice"
        if iteration.embeddings:
            yield from self.table(store.uri(embeddings.table_name(iteration)), None)

    def _manifest(self, store: Store, manifest: Manifest) -> Problems:
        damage = list(self.table(store.uri(manifest.table), manifest.version))
        if not damage and manifests.digest_of(manifests.open_manifest(store, manifest)) != manifest.digest:
            damage.append("its rows have changed")
        yield from damage
        if not manifest.removed:
            yield from self.table(store.uri(store.iteration(manifest.iteration).table), manifest.labels_version)

    def _model(self, store: Store, model: Model) -> Problems:
        folder = store.model_folder(model.name)
        yield from (f"{folder}/{name} is missing or has changed" for name in model_files.damaged(folder, model))
        lost = (number for number in model.manifests if not store.catalog.get(Manifest, number).has_ids)
        yield from (f"the ids of manifest {number}, which it trained on, have been removed" for number in lost)

    def _image_files(self, store: Store) -> Problems:
        images = Images(store)
        ids = images.ids(f"split <> '{GONE}'")
        chunks = np.array_split(ids, len(ids) // _IMAGES_AT_ONCE + 1)
        for files in map_ahead(ImageReader(images).read, chunks, min(cores(), 16)) if len(ids) else ():
            yield from (f"{file.path} {file.reason}" for file in files if isinstance(file, Failure))
            self.counts["images"] += len(files)
            self.reporter.advance("Checking", self.counts["images"], len(ids))
