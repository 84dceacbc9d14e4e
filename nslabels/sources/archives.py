"""Zip and tar files: WebDataset shards, or folders packed up. The store keeps their images' bytes."""

import json
import lzma
import os
import posixpath
import re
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
from nslabels.limits import BadImage, check_bytes, check_classes
from nslabels.sources import layout, metadata
from nslabels.sources.entries import LABEL_NAMES, Entry, ReadOptions, Source

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_SIDECAR_BYTES = 1 << 20
_KINDS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


@dataclass
class _Index:
    """An archive's images by name, with what their samples' other files say, but without their bytes."""

    entries: dict[str, Entry] = field(default_factory=dict)
    ignored: Counter[str] = field(default_factory=Counter)
    states_labels: bool = False


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and layout.kind_of(name) != layout.HIDDEN


def read_archives(folder: Path, names: list[str], others: list[str], reading: ReadOptions) -> Source:
    """The archives called `names` below `folder`, beside which lie `others`."""
    reading.allow_only("an archive", "split", "image_column", "label_column", "classes")
    where = folder / names[0] if len(names) == 1 else folder
    ignored, folders, stated = Counter(map(layout.kind_of, others)), Counter[str](), set[str | None]()
    chosen, split = _of_split(names, reading, where)
    kinds: dict[str, pa.DataType] = {}
    for name in chosen:
        index = _index(folder / name, reading)
        ignored += index.ignored
        folders.update(member[: member.rfind("/") + 1] for member in index.entries)
        for entry in index.entries.values():
            stated |= {entry.label} if index.states_labels else set()
            for column, value in (entry.metadata or {}).items():
                kinds[column] = metadata.common_type(kinds.get(column), _KINDS[type(value)])

    top = _top(list(folders), split, where)
    total = sum(count for name, count in folders.items() if name.startswith(top))
    ignored += Counter({"(other splits)": folders.total() - total + len(names) - len(chosen)})
    layout.require_images(where, total, ignored)
    check_classes(len(stated), str(where))
    if reading.needs_labels and not stated:
        below = {layout.first_folder(name[len(top) :]) for name in folders if name.startswith(top)}
        layout.require_classes(where, below, "Choose one with --split.")
    return Source(
        location=os.path.join(folder, ""),
        loose=False,
        entries=(entry for name in chosen for entry in _entries(folder, name, top, bool(stated), reading)),
        total=total,
        whole=() if reading.image_column else tuple(f"{name}#{top}" for name in chosen),
        states_labels=bool(stated),
        metadata=pa.schema(kinds),
        ignored=ignored,
    )


def _of_split(names: list[str], reading: ReadOptions, where: Path) -> tuple[list[str], str | None]:
    """The archives whose names say that they are of the split asked for; or all, and the folder to find in them."""
    words = {name: set(re.findall(r"[^\W\d_]+", name.lower())) for name in names}
    if reading.split is None:
        splits = set().union(*words.values()) - set.intersection(*words.values())
        require(
            not (reading.needs_labels and len(splits & layout.SPLIT_NAMES) > 1),
            f"The archives in {where} are of several splits ({listing(sorted(splits & layout.SPLIT_NAMES))}). "
            "Choose one with --split.",
        )
        return names, None
    chosen = [name for name in names if reading.split.lower() in words[name]]
    return (chosen, None) if 0 < len(chosen) < len(names) else (names, reading.split)


def _top(folders: list[str], split: str | None, where: Path) -> str:
    """The folder that holds the class folders: below any that merely wrap everything, and below `split`'s."""
    top = ""
    while below := [name[len(top) :] for name in folders if name.startswith(top)]:
        children = {layout.first_folder(name) for name in below}
        if split is not None and split in children:
            top, split = f"{top}{split}/", None
        elif len(children) == 1 and all(name.count("/") > 1 for name in below):
            top += f"{children.pop()}/"
        else:
            found = listing(sorted(filter(None, children))) or "none"
            require(split is None, f"{where} has no archive or folder for the split {split}. Its folders: {found}.")
            break
    return top


def _entries(folder: Path, archive: str, top: str, stated: bool, reading: ReadOptions) -> Iterator[Entry]:
    described = _index(folder / archive, reading).entries
    for name, size, read in members(folder / archive):
        if name in described and name.startswith(top):
            entry = described.pop(name)
            if not stated and not entry.problem:
                placed = layout.entry(name, layout.first_folder(name[len(top) :]), reading.needs_labels)
                entry.label, entry.problem = placed.label, placed.problem
            entry.path, entry.data = f"{archive}#{entry.path}", b""
            try:
                check_bytes(size)
                entry.data = read()
            except BadImage as error:
                entry.problem = str(error)
            yield entry


def _index(path: Path, reading: ReadOptions) -> _Index:
    index, sidecars = _Index(), defaultdict[str, dict[str, bytes | BadImage]](dict)
    for name, size, read in members(path):
        (key, suffix), kind = _sample(name), layout.kind_of(name)
        if layout.is_image(name) and reading.image_column in (None, suffix):
            require(name not in index.entries, f"{path} holds more than one file called {name}. Pack it again.")
            index.entries[name] = layout.entry(name, None, False)
            continue
        index.ignored[kind] += 1
        if kind != layout.HIDDEN and size <= _SIDECAR_BYTES and suffix in ("cls", "json", reading.label_column):
            try:
                sidecars[key][suffix] = read()
            except BadImage as error:
                sidecars[key][suffix] = error

    samples = Counter(_sample(name)[0] for name in index.entries)
    for name, entry in index.entries.items():
        if (key := _sample(name)[0]) in sidecars:
            if samples[key] > 1:
                suffixes = listing(sorted(_sample(other)[1] for other in index.entries if _sample(other)[0] == key))
                raise NslabelsError(f"Samples in {path} have several images ({suffixes}). Choose with --image-column.")
            index.ignored.subtract(layout.kind_of(f"{key}.{suffix}") for suffix in sidecars[key])
            try:
                index.states_labels |= _describe(entry, sidecars[key], reading)
            except (ValueError, BadImage) as error:
                entry.problem = f"its label or metadata can't be read: {first_line(error)}"
    return index


def _describe(entry: Entry, sidecars: dict[str, bytes | BadImage], reading: ReadOptions) -> bool:
    """Fill in an entry from its WebDataset sample's other files. Returns whether they state its label."""
    fields: dict[str, Any] = {}
    for suffix, data in sidecars.items():
        if isinstance(data, BadImage):
            raise data
        if suffix != "json":
            fields[suffix] = data.decode("utf-8-sig").strip()
        elif isinstance(found := json.loads(data, parse_int=_whole), dict):
            fields = {name: value for name, value in found.items() if type(value) in _KINDS} | fields
    names = [reading.label_column] if reading.label_column else ["cls", *LABEL_NAMES]
    column = next((name for name in names if name in fields), None)
    if column is not None:
        value = fields.pop(column)
        entry.label = None if value in (-1, "-1") else reading.class_of(value)
    entry.metadata = fields
    return column is not None


def _whole(digits: str) -> int | str:
    """A number too long for 64 bits, such as a hash, stays text."""
    return int(digits) if len(digits) < 19 else digits


def _sample(name: str) -> tuple[str, str]:
    """WebDataset's rule: a file belongs to the sample named by what comes before the first dot."""
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower()


_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, KeyError)


def members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Each file's name, size and reader, in stored order. A reader raises `BadImage`."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for info in zipped.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        yield _tidy(_zip_name(info)), info.file_size, partial(_read, zipped, info)
            return
        with tarfile.open(path) as tar:
            for member in tar:
                if not member.isdir():
                    yield _tidy(member.name), member.size, partial(_read, tar, member)
            # tarfile takes a file cut off between two members for a whole one.
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it ends too early")
    except _DAMAGE as error:
        raise NslabelsError(f"Can't read the archive {path}: {first_line(error)}. Fetch or pack it again.") from None


def _read(archive: zipfile.ZipFile | tarfile.TarFile, member: Any) -> bytes:
    try:
        file = archive.open(member) if isinstance(archive, zipfile.ZipFile) else archive.extractfile(member)
        return file.read() if file else b""
    except _DAMAGE as error:
        raise BadImage(f"can't be read from its archive: {first_line(error)}") from None


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    flagged, from_unix = info.flag_bits & 0x800, info.create_system == 3
    return os.fsdecode(info.filename.encode("cp437")) if from_unix and not flagged else info.filename


def _tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
