"""Manifests: immutable tables of selected ids, and the copies of them that users pass to `train`."""

import json
import os
import shlex
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from nslabels import places
from nslabels.errors import NslabelsError, require
from nslabels.store import Location, Store, tables
from nslabels.store.records import Manifest

DEFAULT_PATH = "manifest.lance"
SCHEMA = pa.schema(
    {"id": pa.int64(), "label": pa.string(), "conf": pa.float32(), "repeats": pa.int64(), "weight": pa.float32()}
)
_MARK = b"nslabels"
_TABLE_FOLDERS = {"data", "_transactions", "_versions"}


class _Digest:
    """A hash of a manifest's rows that does not depend on how they are cut into batches."""

    def __init__(self) -> None:
        self._columns = [xxhash.xxh3_128() for _ in range(len(SCHEMA) + 1)]

    def watch(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            labels = batch["label"]
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(labels)], labels), "")[0].as_buffer()
            numbers = [*(batch[name] for name in SCHEMA.names if name != "label"), pc.binary_length(labels)]
            parts = [text, *(column.to_numpy(zero_copy_only=False) for column in numbers)]
            for column, part in zip(self._columns, parts, strict=True):
                column.update(part)
            yield batch

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(column.digest() for column in self._columns))


def save(store: Store, rows: Iterable[pa.RecordBatch], **lineage: Any) -> Manifest:
    """Store `rows` as the next manifest. `lineage` is the fields of `Manifest` that say how they were chosen."""
    name, digest = f"manifest_{uuid.uuid4().hex[:12]}", _Digest()
    schema = SCHEMA.with_metadata({_MARK: json.dumps({"store": store.header.uuid, "table": name})})
    reader = pa.RecordBatchReader.from_batches(schema, digest.watch(batch.cast(schema) for batch in rows))
    try:
        version = tables.pin(tables.replace(store.uri(name), reader, None))
    except BaseException:
        places.remove(store.uri(name))
        raise
    store.upgrade()
    catalog = store.catalog

    def numbered() -> Manifest:
        store.iteration(lineage["iteration"])  # `gc` may have removed it meanwhile
        return Manifest(
            number=catalog.next_number(Manifest), table=name, version=version, digest=digest.hex(), **lineage
        )

    return catalog.put(numbered)


def open_manifest(store: Store, manifest: Manifest) -> tables.Table:
    return tables.get(store.uri(manifest.table), manifest.version)


def check_destination(store: Store, out: Location) -> Path:
    """Where a copy may go: a new path or an earlier copy, never other data."""
    require("://" not in os.fspath(out), "--out is a path on this machine. The store has its own copy, wherever it is.")
    path = Path(out).expanduser().resolve()
    require(not store.holds(path), f"{out} is inside the store. Choose another path with --out.")
    require(path.parent.is_dir(), f"The folder {path.parent} does not exist. Make it, or choose another --out.")
    require(os.access(path.parent, os.W_OK), f"{path.parent} is not writable. Choose another path with --out.")
    if path.exists():
        # A copy that was stopped before its first commit has folders and no version.
        begun = path.suffix == ".lance" and path.is_dir() and tables.find(str(path)) is None
        ours = _mark(str(path)) is not None and not (path.parent / "catalog.lance").exists()
        require(
            ours or (path.is_dir() and set(os.listdir(path)) <= (_TABLE_FOLDERS if begun else set())),
            f"{out} exists and is not a copy of a manifest. Choose another path with --out.",
        )
    return path


def copy(store: Store, manifest: Manifest, path: Path) -> None:
    rows = open_manifest(store, manifest).scanner(scan_in_order=True).to_reader()
    # The store keeps every manifest, so the copy's own history is only weight.
    table = tables.replace(str(path), rows, tables.find(str(path)))
    table.cleanup_old_versions(retain_versions=1, error_if_tagged_old_versions=False)


def identify(store: Store, location: Location) -> Manifest:
    """The stored manifest that `location` is a copy of. An edited copy, or another store's, is refused."""
    path = places.resolve(location)
    require(
        places.is_folder(path) or places.is_file(path),
        f"There is no manifest at {location}. Make one with `nslabels query`.",
    )
    mark = _mark(path)
    if mark is None:
        raise NslabelsError(f"{location} is not a manifest. Make one with `nslabels query`.")
    manifest = next((record for record in store.catalog.all(Manifest) if record.table == mark["table"]), None)
    if mark["store"] != store.header.uuid or manifest is None:
        raise NslabelsError(
            f"{location} was made from another store than {store.path}. "
            "Name that store with --store, or run `nslabels query` on this one."
        )
    require(not manifest.removed, f"{location} is manifest {manifest.number}, which `gc` has removed.")
    require(
        digest_of(tables.get(path)) == manifest.digest,
        f"{location} has changed since it was written. Make it again: {redo_command(manifest)}",
    )
    return manifest


def digest_of(table: tables.Table) -> str:
    digest = _Digest()
    if table.schema.equals(SCHEMA):
        for _ in digest.watch(table.to_batches(scan_in_order=True)):
            pass
    return digest.hex()


def redo_command(manifest: Manifest) -> str:
    words = ["nslabels", "query", *filter(None, [manifest.predicate]), "--iteration", str(manifest.iteration)]
    for option, value in ({"balance": manifest.balance, "max_repeat": manifest.max_repeat} | manifest.rules).items():
        if value is not None:
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _mark(path: str) -> dict[str, str] | None:
    table = tables.find(path) if places.is_folder(path) else None
    mark = (table.schema.metadata or {}).get(_MARK) if table is not None else None
    return json.loads(mark) if mark else None
