"""Zip and tar files: WebDataset shards, or folders packed up. The store keeps their images' bytes."""

import json
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.limits import check_classes
from nslabels.pixels.unusable import Unusable, check_bytes
from nslabels.sources import layout, metadata
from nslabels.sources.entries import LABEL_NAMES, Entry, Reading, Source

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
_SIDECAR_BYTES = 1 << 20
_KINDS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


@dataclass
class _Index:
    """An archive's images by name, without their bytes."""

    entries: dict[str, Entry] = field(default_factory=dict)
    ignored: Counter[str] = field(default_factory=Counter)
    states_labels: bool = False


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and layout.kind_of(name) != layout.HIDDEN


def read_archives(folder: Path, names: list[str], others: list[str], reading: Reading) -> Source:
    """The archives called `names` below `folder`, beside which lie `others`."""
    reading.allow_only("an archive", "split", "image_column", "label_column", "classes")
    where = folder / names[0] if len(names) == 1 else folder
    ignored, labels = Counter(map(layout.kind_of, others)), Counter[str | None]()
    kinds: dict[str, pa.DataType] = {}
    states_labels = False
    for name in names:
        index = _index(folder / name, reading)
        ignored += index.ignored
        states_labels |= index.states_labels
        for entry in index.entries.values():
            labels[entry.label] += 1
            for column, value in (entry.metadata or {}).items():
                kinds[column] = metadata.common_type(kinds.get(column), _KINDS[type(value)])
    layout.require_images(where, labels.total(), ignored)
    if reading.needs_labels and not states_labels:
        layout.require_classes(where, labels, "Choose one with --split.")
    check_classes(len(labels), str(where))
    return Source(
        location=os.path.join(folder, ""),
        loose=False,
        entries=(entry for name in names for entry in _entries(folder, name, reading)),
        total=labels.total(),
        partial=True,
        states_labels=states_labels,
        metadata=pa.schema(kinds),
        ignored=ignored,
    )


def _entries(folder: Path, archive: str, reading: Reading) -> Iterator[Entry]:
    entries = _index(folder / archive, reading).entries
    for name, size, read in _members(folder / archive):
        if entry := entries.pop(name, None):
            entry.path, entry.data = f"{archive}#{entry.path}", b""
            try:
                check_bytes(size)
                entry.data = read()
            except (Unusable, *_DAMAGE) as error:
                entry.problem = first_line(error)
            yield entry


def _index(path: Path, reading: Reading) -> _Index:
    index, images, sidecars = _Index(), list[str](), defaultdict[str, dict[str, Any]](dict)
    for name, size, read in _members(path):
        key, suffix = _sample(name)
        kind = layout.kind_of(name)
        if layout.is_image(name) and reading.image_column in (None, suffix):
            images.append(name)
            continue
        index.ignored[kind] += 1
        if kind != layout.HIDDEN and size <= _SIDECAR_BYTES and suffix in ("cls", "json", reading.label_column):
            sidecars[key][suffix] = read()
    twice = [name for name, count in Counter(images).items() if count > 1]
    require(not twice, f"{path} holds more than one file called {listing(twice)}. Pack it again.")

    below = _below_wrappers(images, reading.split, path)
    index.ignored += Counter({"(other splits)": len(images) - len(below)})
    samples, stated = Counter(_sample(name)[0] for name in below), set[str]()
    for name, rest in below.items():
        key = _sample(name)[0]
        if key in sidecars and samples[key] > 1:
            suffixes = listing(sorted(_sample(other)[1] for other in below if _sample(other)[0] == key))
            raise NslabelsError(f"Samples in {path} have several images ({suffixes}). Choose with --image-column.")
        entry = index.entries[name] = layout.entry(name, layout.first_folder(rest), False)
        if key in sidecars:
            index.ignored.subtract(layout.kind_of(f"{key}.{suffix}") for suffix in sidecars[key])
            if _describe(entry, sidecars[key], reading):
                stated.add(name)
    index.states_labels = bool(stated)
    for name, entry in index.entries.items():
        if stated and name not in stated:
            entry.label = None  # its neighbours' labels are stated, so its folder is no class
        elif reading.needs_labels and not stated and entry.label is None:
            entry.problem = entry.problem or "it is not in a class folder"
    return index


def _describe(entry: Entry, sidecars: dict[str, bytes], reading: Reading) -> bool:
    """Fill in an entry from its WebDataset sample's other files. Returns whether they state its label."""
    try:
        fields = json.loads(sidecars.get("json", b"{}"))
        fields = {k: v for k, v in fields.items() if k and type(v) in _KINDS} if isinstance(fields, dict) else {}
        fields |= {suffix: data.decode("utf-8-sig").strip() for suffix, data in sidecars.items() if suffix != "json"}
        column = next((name for name in (reading.label_column, "cls", *LABEL_NAMES) if name in fields), None)
        stated = column is not None and reading.label_column in (None, column)
        if stated:
            value = fields.pop(str(column))
            entry.label = None if value in (-1, "-1") else reading.class_of(value)
        entry.metadata = fields
    except ValueError as error:
        entry.problem = f"its label or metadata can't be read: {first_line(error)}"
        return False
    return stated


def _sample(name: str) -> tuple[str, str]:
    """WebDataset's rule: a file belongs to the sample named by what comes before the first dot."""
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower()


def _below_wrappers(names: list[str], split: str | None, path: Path) -> dict[str, str]:
    """Each name's path below the folders that merely wrap everything, and below `split`'s."""
    below = {name: name for name in names}
    while below:
        tops = {layout.first_folder(rest) for rest in below.values()}
        if split is not None and split in tops:
            below, split = {name: rest for name, rest in below.items() if layout.first_folder(rest) == split}, None
        elif len(tops) > 1 or any(rest.count("/") < 2 for rest in below.values()):
            require(split is None, f"{path} has no folder {split}. It has: {listing(sorted(filter(None, tops)))}.")
            break
        below = {name: rest.partition("/")[2] for name, rest in below.items()}
    return below


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Each file's name, size and reader, in stored order. Nothing is ever extracted."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for info in zipped.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        yield _tidy(_zip_name(info)), info.file_size, partial(zipped.read, info)
            return
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() or member.islnk():
                    yield _tidy(member.name), member.size, partial(_read_member, tar, member)
            # tarfile takes a file cut off between two members for a whole one.
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it ends too early")
    except _DAMAGE as error:
        raise NslabelsError(f"Can't read the archive {path}: {first_line(error)}. Fetch or pack it again.") from None


def _read_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read() if file else b""


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    flagged, from_unix = info.flag_bits & 0x800, info.create_system == 3
    return os.fsdecode(info.filename.encode("cp437")) if from_unix and not flagged else info.filename


def _tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
