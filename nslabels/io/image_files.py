"""Reading an image's file, from this machine or from S3."""

import os

from nslabels import fs
from nslabels.errors import NslabelsError, first_line
from nslabels.limits import BadImage, check_bytes


def read_file(path: str) -> bytes:
    try:
        if not fs.is_remote(path):
            return _read_local(path)
        from nslabels import s3  # slow to import

        return s3.read(path, check_bytes)
    except OSError as error:
        raise _unreadable(path, error) from None


def file_stamp(path: str) -> tuple[int, int]:
    """Return a file's size, and when it was written in nanoseconds."""
    try:
        return fs.stamp(path)
    except OSError as error:
        raise _unreadable(path, error) from None


def _read_local(path: str) -> bytes:
    """Return a file's bytes in four system calls. `open` and `read` make twice as many, for every image of a job."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        check_bytes(size)
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):  # as a network mount may need
            data += more
        return data
    finally:
        os.close(descriptor)


def _unreadable(path: str, error: OSError) -> Exception:
    """Return the error to raise. A server that fails says nothing about the image, so that stops the job."""
    if fs.is_remote(path) and not isinstance(error, FileNotFoundError):
        return NslabelsError(f"Can't read {path}: {first_line(error)} Run the same command again to carry on.")
    return BadImage(f"can't be read: {os.strerror(error.errno or 0)}")
