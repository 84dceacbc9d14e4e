"""Looking at one entry's bytes, unless they can't have changed."""

from typing import Any, NamedTuple

from nslabels import places
from nslabels.pixels import Facts, content_hash, examine
from nslabels.pixels.unusable import Unusable, check_bytes
from nslabels.sources.entries import Entry
from nslabels.store.files import read_file, unreadable

Row = dict[str, Any]  # of the `images` table


class Content(NamedTuple):
    hash: str
    size: int
    mtime: int
    facts: Facts

    def columns(self) -> Row:
        facts = self.facts
        sizes = {"width": facts.width, "height": facts.height, "file_size": self.size, "file_mtime": self.mtime}
        return {"hash": self.hash, "plain": facts.plain, **sizes}


def inspect(entry: Entry, path: str, known: Row | None, *, distrust: bool) -> Content | str | None:
    """The entry's new content, or the reason why it can't be used, or None if it is as the store knows it.

    A loose file of the known size and time is not read, unless we `distrust` it.
    """
    if entry.problem:
        return entry.problem
    try:
        data, mtime = entry.data, 0
        if data is None:
            size, mtime = entry.stamp or _stamp(path)
            if known and not distrust and (known["file_size"], known["file_mtime"]) == (size, mtime):
                return None
            data = read_file(path)
        check_bytes(len(data))
        digest = content_hash(data)
        return None if known and known["hash"] == digest else Content(digest, len(data), mtime, examine(data))
    except Unusable as error:
        return str(error)


def _stamp(path: str) -> tuple[int, int]:
    try:
        return places.stamp(path)
    except OSError as error:
        raise unreadable(path, error) from None
