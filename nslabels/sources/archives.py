"""Zip and tar files: WebDataset shards, or folders packed up. The store keeps their images' bytes."""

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

from nslabels.errors import NslabelsError, first_line, listing, require
from nslabels.io import table_reader
from nslabels.io.paths import escaped
from nslabels.io.text import InputFile
from nslabels.limits import BadImage, check_bytes
from nslabels.sources import layout, metadata, sidecars
from nslabels.sources.entries import Entry, ReadOptions
from nslabels.sources.folders import MAX_DEPTH
from nslabels.sources.tree import Tree

_MAX_SIDECAR_BYTES = 1 << 20
_MAX_HELD_BYTES = 1 << 30  # of lists and annotations, which can't be read again without unpacking all before them


@dataclass
class _Index:
    """An archive's images by name, with what their samples' other files say, but without their bytes."""

    entries: dict[str, Entry] = field(default_factory=dict)
    others: dict[str, bytes | None] = field(default_factory=dict)  # with the bytes of those that may hold labels
    has_sidecars: bool = False


class ArchiveTree(Tree):
    """The archives called `archives` below `folder`, beside which lie `others`. Each archive counts as a folder."""

    def __init__(self, folder: Path, archives: list[str], others: list[str], reading: ReadOptions) -> None:
        title = folder / archives[0] if len(archives) == 1 else folder
        super().__init__(str(title), os.path.join(folder, ""), loose=False)
        self._folder = folder
        self._archives = archives
        self._others = others
        self._reading = reading
        self._held: dict[str, bytes] = {}
        self._room = _MAX_HELD_BYTES
        self._with_sidecars: set[str] = set()
        types = metadata.ColumnTypes()
        for name in others:
            self.count(name)
        for archive in archives:
            require(escaped(archive) == archive, f"The name {escaped(archive)} is not UTF-8. Rename it.")
            self._scan(archive, types)
        self.metadata = types.schema

    def names(self) -> Iterator[str]:
        yield from self._others
        yield from self._held
        for archive in self._archives:
            yield from (f"{archive}/{name}" for name, _, _ in members(self._folder / archive) if self._is_image(name))

    def file(self, name: str) -> InputFile:
        held = self._held.get(name)
        require(held is not None or name in self._others, f"{name} can't be read from its archive. Unpack it.")
        return InputFile(self._folder / name, held)

    def scopes(self, folder: str) -> list[str]:
        if self._reading.image_column:  # other images of the same samples may have been added
            return []
        above = folder and f"{folder}/"
        inside = [f"{name}#{above[len(name) + 1 :]}" for name in self._archives if above.startswith(f"{name}/")]
        return inside or [f"{name}#" for name in self._archives if name.startswith(above)]

    def entries(self, folders: set[str], wanted: Callable[[str], bool]) -> Iterator[tuple[str, Entry]]:
        parents = {folder[:end] for folder in folders for end, mark in enumerate(f"{folder}/") if mark == "/"}
        for archive in filter(parents.__contains__, self._archives):
            path = self._folder / archive
            described = self._index(path).entries if archive in self._with_sidecars else {}
            for name, size, read in members(path):
                if self._is_image(name) and wanted(f"{archive}/{name}"):
                    entry = described.pop(name, None) or layout.entry(name)
                    entry.path = f"{archive}#{entry.path}"
                    try:
                        check_bytes(size)
                        entry.data = read()
                    except BadImage as error:
                        entry.data = b""
                        entry.problem = str(error)
                    yield f"{archive}/{name}", entry

    def _scan(self, archive: str, types: metadata.ColumnTypes) -> None:
        index = self._index(self._folder / archive)
        if index.has_sidecars:
            self._with_sidecars.add(archive)
        for name, entry in index.entries.items():
            self.count(f"{archive}/{name}")
            types.update(entry.metadata or {})
            if entry.label is not None:
                self.stated_labels.setdefault(layout.folder_of(f"{archive}/{name}"), set()).add(entry.label)
        for name, data in index.others.items():
            if layout.is_image(name):
                self.ignored[layout.kind_of(name)] += 1
                continue
            self.count(f"{archive}/{name}")
            if data is not None:
                self._held[f"{archive}/{name}"] = data
                self._room -= len(data)

    def _is_image(self, name: str) -> bool:
        """Tell whether a member is an image to add. `--image-column` may name one suffix of each sample's."""
        suffix = self._reading.image_column
        names_suffix = suffix is not None and layout.is_image(f"sample.{suffix}")
        return layout.is_image(name) and (not names_suffix or _sample(name)[1] == suffix)

    def _index(self, path: Path) -> _Index:
        index = _Index()
        label_column = self._reading.label_column
        samples = defaultdict[str, dict[str, bytes | BadImage]](dict)
        room = self._room
        for name, size, read in members(path):
            require(name.count("/") <= MAX_DEPTH, f"The folders in {path} are nested more than {MAX_DEPTH} deep.")
            if self._is_image(name):
                require(name not in index.entries, f"{path} holds more than one file called {name}. Pack it again.")
                index.entries[name] = layout.entry(name)
                continue
            index.others[name] = None
            key, suffix = _sample(name)
            kind = layout.kind_of(name)
            is_sidecar = (
                kind != layout.HIDDEN and size <= _MAX_SIDECAR_BYTES and suffix in ("cls", "json", label_column)
            )
            if is_sidecar or (kind in (*table_reader.SUFFIXES, *sidecars.SUFFIXES) and size <= room):
                room -= size
                content: bytes | BadImage
                try:
                    content = index.others[name] = read()
                except BadImage as error:
                    content = error
                if is_sidecar:
                    samples[key][suffix] = content
        _describe_samples(path, index, samples, label_column)
        return index


def _describe_samples(
    path: Path, index: _Index, samples: dict[str, dict[str, bytes | BadImage]], label_column: str | None
) -> None:
    """Fill in each entry from the other files of its WebDataset sample."""
    images = Counter(_sample(name)[0] for name in index.entries)
    for name, entry in index.entries.items():
        key = _sample(name)[0]
        if key not in samples:
            continue
        if images[key] > 1:
            suffixes = listing(sorted(_sample(other)[1] for other in index.entries if _sample(other)[0] == key))
            raise NslabelsError(f"Samples in {path} have several images ({suffixes}). Choose with --image-column.")
        index.has_sidecars = True
        fields: dict[str, Any] = {}
        try:
            for suffix, content in samples[key].items():
                if isinstance(content, BadImage):
                    raise content
                fields |= sidecars.read_fields(suffix, content)
            entry.label, entry.metadata = sidecars.label_and_metadata(fields, label_column)
        except (ValueError, BadImage) as error:
            entry.problem = f"its label or metadata can't be read: {first_line(error)}"
    for name in list(index.others):
        key, suffix = _sample(name)
        if key in images and suffix in samples.get(key, ()):
            del index.others[name]
        elif key in images and key in samples:  # such as a caption
            index.others[name] = None


def _sample(name: str) -> tuple[str, str]:
    """Return a file's sample and suffix. By WebDataset's rule, the first dot parts them."""
    folder, base = posixpath.split(name)
    stem, _, suffix = base.partition(".")
    return posixpath.join(folder, stem), suffix.lower()


_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, KeyError)


def members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Yield each file's name, size and reader, in stored order. A reader raises `BadImage`."""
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
    """Return a member's name. macOS and Linux write UTF-8 without setting the flag that says so."""
    flagged = info.flag_bits & 0x800
    from_unix = info.create_system == 3
    return os.fsdecode(info.filename.encode("cp437")) if from_unix and not flagged else info.filename


def _tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
