"""Reading, hashing and checking a source's files on every core. Worker processes import this, so it needs no Lance."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from nslabels import fs, threads
from nslabels.io.decode import content_hash, examine
from nslabels.io.image_files import file_stamp, read_file
from nslabels.limits import BadImage, check_bytes
from nslabels.sources.image_match import thumbnail

Stamp = tuple[int, int]  # a file's size and time

# Python's part of the work holds the GIL, so only processes use more than one core. Starting them takes a moment.
PROCESSES_FROM = 4096  # new files
_FILES_A_TASK = 256
_REMOTE_FILES_A_TASK = 4
_MAX_WORKERS = 16  # which is more than the one process that commits can keep up with


class Request(NamedTuple):
    """A file to look at."""

    path: str
    data: bytes | None  # if the source has the bytes itself
    stamp: Stamp | None  # if the source knows it already
    known_stamp: Stamp | None  # with which the file need not be read
    known_hash: str | None


class Content(NamedTuple):
    """What was found in a file. The first fields are columns of `images`."""

    hash: str
    width: int
    height: int
    plain: bool
    file_size: int
    file_mtime: int
    depth: tuple[str, float] | None
    thumbnail: bytes | None  # for the search for near-copies


# A file's new content, or the reason why it can't be used, or None if it is as the store knows it.
Finding = Content | str | None


class Inspector(ExitStack):
    """This looks at files on up to `cores` cores. Leaving it ends the processes that it has started."""

    def __init__(self, cores: int | None = None) -> None:
        super().__init__()
        self._workers = min(cores or threads.cores(), _MAX_WORKERS)
        self._new_files = 0
        self._processes: Executor | None = None

    def inspect(self, requests: list[Request], *, thumbnails: bool) -> Iterator[list[Finding]]:
        """Yield the findings in order, a few at a time."""
        work = partial(_inspect_some, thumbnails=thumbnails)
        remote = bool(requests) and requests[0].data is None and fs.is_remote(requests[0].path)
        size = _REMOTE_FILES_A_TASK if remote else _FILES_A_TASK
        tasks = (requests[start : start + size] for start in range(0, len(requests), size))
        if remote:
            return threads.map_ahead(work, tasks, fs.READERS)
        self._new_files += sum(request.known_hash is None for request in requests)
        if self._processes is None and self._workers > 1 and self._new_files >= PROCESSES_FROM:
            self._processes = self.enter_context(threads.processes(self._workers))
        if self._processes is None:
            return threads.map_ahead(work, tasks, self._workers)
        return threads.map_on(self._processes, work, tasks, 2 * self._workers)


def _inspect_some(requests: list[Request], *, thumbnails: bool) -> list[Finding]:
    findings: list[Finding] = []
    for request in requests:
        try:
            findings.append(_inspect(request, thumbnails))
        except BadImage as error:
            findings.append(str(error))
    return findings


def _inspect(request: Request, with_thumbnail: bool) -> Content | None:
    path, data, stamp, known_stamp, known_hash = request
    mtime = 0
    if data is None:
        stamp = stamp or file_stamp(path)
        if stamp == known_stamp:
            return None
        mtime = stamp[1]
        data = read_file(path)
    check_bytes(len(data))
    digest = content_hash(data)
    if digest == known_hash:
        return None
    facts = examine(data)
    # A deep image's scale is known only once its whole source has been seen.
    grey = thumbnail(data, (facts.width, facts.height), {}).tobytes() if with_thumbnail and not facts.depth else None
    return Content(digest, facts.width, facts.height, facts.plain, len(data), mtime, facts.depth, grey)
