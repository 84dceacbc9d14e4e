"""Reading a source's images where they are, without adding them to a store."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from nslabels import fs
from nslabels.io.decode import examine
from nslabels.io.image_files import read_file
from nslabels.limits import BadImage
from nslabels.sources.entries import Entry, Source
from nslabels.store.failures import Failure
from nslabels.store.reader import File, Whites
from nslabels.store.tables import Ids


def with_full_paths(source: Source) -> Iterator[Entry]:
    """Yield a source's entries, with the paths that the store would show for them."""
    prefix = source.location.rstrip("/") + "/" if source.loose else source.location
    for entry in source.entries:
        entry.path = prefix + entry.path
        yield entry


class EntryReader:
    """A `Reader` of entries that have full paths. An entry's id is its index.

    Only an image's header is checked here. Decoding finds any other damage.
    """

    def __init__(self, entries: list[Entry], whites: Whites) -> None:
        self.entries = entries
        self._whites = whites
        remote = any(entry.data is None and fs.is_remote(entry.path) for entry in entries)
        self._map = ThreadPoolExecutor(fs.READERS, "nslabels").map if remote else map

    def read(self, ids: Ids) -> list[File | Failure]:
        return list(self._map(self._read, ids.tolist()))

    def crops(self, geometry: object) -> None:
        return None

    def _read(self, index: int) -> File | Failure:
        entry = self.entries[index]
        if entry.problem:
            return Failure(entry.path, entry.problem, index)
        try:
            data = read_file(entry.path) if entry.data is None else entry.data
            facts = examine(data, load=False)
        except BadImage as error:
            return Failure(entry.path, str(error), index)
        return File(index, entry.path, data, facts.width, facts.height, facts.plain, self._whites)
