"""Manifests: immutable tables of selected ids, and the copies of them that users pass to `train`."""

import json
import os
import shlex
import uuid
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from lance.fragment import FragmentMetadata

from nslabels import fs
from nslabels.errors import NslabelsError, require
from nslabels.options.base import Location
from nslabels.store import Store, inventory, tables
from nslabels.store.records import Manifest
from nslabels.threads import cores, grouped, map_ahead

SCHEMA = pa.schema(
    {"id": pa.int64(), "label": pa.string(), "conf": pa.float32(), "repeats": pa.int64(), "weight": pa.float32()}
)
_CODED_FROM = 500_000  # rows in a file
_MARK = b"nslabels"
_TABLE_FOLDERS = {"data", "_transactions", "_versions"}


class _Digest:
    """This is a hash of a manifest's rows that does not depend on how they are cut into batches."""

    def __init__(self) -> None:
        self._columns = [xxhash.xxh3_128() for _ in range(len(SCHEMA) + 1)]

    def update(self, batch: pa.RecordBatch) -> None:
        labels = batch["label"]
        ends = np.frombuffer(labels.buffers()[1], np.int32, len(labels) + 1, 4 * labels.offset)
        numbers = [batch[name].to_numpy(zero_copy_only=False) for name in SCHEMA.names if name != "label"]
        parts: list[Any] = [labels.buffers()[2][ends[0] : ends[-1]], *numbers, np.diff(ends)]
        for column, part in zip(self._columns, parts, strict=True):
            column.update(part)

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(column.digest() for column in self._columns))


def save(store: Store, rows: Iterable[pa.RecordBatch], classes: list[str], **lineage: Any) -> Manifest:
    """Store the next manifest. `lineage` is the fields of `Manifest` that say how it was chosen.

    `rows` are in id order, and have `id`, `label_id`, `conf`, `repeats` and perhaps `weight`.
    """
    name = f"manifest_{uuid.uuid4().hex[:12]}"
    digest = _Digest()
    names = pa.array(classes)
    schema = SCHEMA.with_metadata({_MARK: json.dumps({"store": store.header.uuid, "table": name})})

    def named(some: pa.RecordBatch) -> pa.RecordBatch:
        weight = some["weight"] if "weight" in some.schema.names else np.ones(len(some), np.float32)
        label = pc.take(names, some["label_id"], boundscheck=False)
        return pa.record_batch([some["id"], label, some["conf"], some["repeats"], weight], schema=schema)

    def write(group: list[pa.RecordBatch]) -> tuple[pa.Table, list[FragmentMetadata]]:
        table = pa.Table.from_batches(map(named, group))
        if len(table) < _CODED_FROM:
            return table, tables.write(store.uri(name), table)
        # Lance would hash every name to find the dictionary that we have. Its pages are read as the schema's strings.
        label_ids = pa.concat_arrays([some["label_id"] for some in group])
        coded = table.set_column(1, "label", pa.DictionaryArray.from_arrays(label_ids, names, safe=False))
        return table, tables.write(store.uri(name), coded)

    try:
        groups = grouped(filter(len, rows), len, tables.FRAGMENT_ROWS // 2)
        fragments: list[FragmentMetadata] = []
        last = -1
        # One thread is always waiting for the disk.
        with closing(map_ahead(write, groups, min(cores(), 6) + 1)) as written:
            for table, some in written:
                fragments += some
                for batch in table.to_batches():
                    ids = batch["id"].to_numpy()
                    assert ids[0] > last and tables.ascending(ids)
                    digest.update(batch)
                    last = ids[-1]
        version = tables.pin(tables.commit(store.uri(name), fragments, schema, None))
    except BaseException:
        inventory.forget_table(store.path, name)
        fs.remove(store.uri(name))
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
    """Return where a copy may go: a new path or an earlier copy, never other data."""
    path = fs.output_path(out, store.path)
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
    original = open_manifest(store, manifest)
    (path / "data").mkdir(parents=True, exist_ok=True)
    for name in tables.digests(original):
        fs.download(f"{store.uri(manifest.table)}/data/{name}", path / "data" / name)
        fs.sync(path / "data" / name)
    fs.sync(path / "data")
    fragments = [fragment.metadata for fragment in original.get_fragments()]
    table = tables.commit(str(path), fragments, original.schema, tables.find(str(path)))
    # The store keeps every manifest, so the copy's own history is only weight.
    table.cleanup_old_versions(retain_versions=1, error_if_tagged_old_versions=False)


def identify(store: Store, location: Location) -> Manifest:
    """Return the stored manifest that `location` is a copy of. An edited copy, or another store's, is refused."""
    path = fs.resolve(location)
    require(
        fs.is_folder(path) or fs.is_file(path),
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
        for batch in filter(len, table.to_batches(scan_in_order=True)):
            digest.update(batch)
    return digest.hex()


def redo_command(manifest: Manifest) -> str:
    """Return the `query` command that makes this manifest again."""
    words = ["nslabels", "query", *filter(None, [manifest.predicate]), "--iteration", str(manifest.iteration)]
    for option, value in ({"balance": manifest.balance, "max_repeat": manifest.max_repeat} | manifest.rules).items():
        if value is not None:
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _mark(path: str) -> dict[str, str] | None:
    table = tables.find(path) if fs.is_folder(path) else None
    mark = (table.schema.metadata or {}).get(_MARK) if table is not None else None
    return json.loads(mark) if mark else None
