"""Which commands are writing to a store right now, so that `gc` can spare what they may be using.

On a disk, each holds a shared lock on the store's folder, which writes nothing and ends with the process. A bucket has
no locks, so there each keeps renewing a small file.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps

from nslabels import fs
from nslabels.options.base import Options

_LEASES = ".jobs"
_RENEW_SECONDS = 20
_EXPIRY_SECONDS = 90


def writes[Declared: Options, Result](function: Callable[[Declared], Result]) -> Callable[[Declared], Result]:
    """Mark a command as one that writes to its store, unless it is given `dry_run`."""

    @wraps(function)
    def as_job(options: Declared) -> Result:
        from nslabels.store import location_of  # slow to import

        with nullcontext() if getattr(options, "dry_run", False) else writing(location_of(options.store)):
            return function(options)

    return as_job


@contextmanager
def writing(store: str) -> Iterator[None]:
    """Run a command that writes to the store at this place. A read-only store is refused before any work is done."""
    fs.require_writable(store)
    if not fs.is_folder(store):  # so there is nothing in it to spare
        yield
        return
    job: AbstractContextManager[object] = _lease(store) if fs.is_remote(store) else _lock(store, fcntl.LOCK_SH)
    with job:
        yield


@contextmanager
def watch(store: str) -> Iterator[bool]:
    """Yield whether any command is writing. If none is, then on a disk none starts until this is left."""
    if fs.is_remote(store):
        oldest = time.time() - _EXPIRY_SECONDS
        yield any(lease.mtime_ns / 1e9 > oldest for lease in fs.items(f"{store}/{_LEASES}"))
        return
    with _lock(store, fcntl.LOCK_EX | fcntl.LOCK_NB) as taken_by_others:
        yield taken_by_others


@contextmanager
def _lock(folder: str, mode: int) -> Iterator[bool]:
    """Lock a folder, and yield whether another lock stood in the way."""
    descriptor = os.open(folder, os.O_RDONLY)
    blocked = False
    try:
        try:
            fcntl.flock(descriptor, mode)
        except OSError as error:  # any other is from a file system with no locks, where `gc` has only --idle to go by
            blocked = isinstance(error, BlockingIOError)
        yield blocked
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would hold it after closing
        os.close(descriptor)


@contextmanager
def _lease(store: str) -> Iterator[None]:
    place = f"{store}/{_LEASES}/{uuid.uuid4().hex}"
    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(_RENEW_SECONDS):
            with suppress(OSError):  # the job's own writes will report a bucket that can't be reached
                fs.write(place, b"")

    fs.write(place, b"")
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        with suppress(OSError):
            fs.remove_file(place)
