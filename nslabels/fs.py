"""Files and folders, on this machine or on S3. A place is an absolute path, or `s3://bucket/key` with no end slash."""

import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from nslabels.errors import NslabelsError, first_line, require

S3 = "s3://"
READERS = 32  # requests in flight to S3, whose latency is the limit
_BLOCK = 8 << 20
_LINKED_FROM = 1 << 20  # bytes


class Item(NamedTuple):
    """A file in a listing."""

    name: str  # below the folder that was listed
    size: int
    mtime_ns: int


def is_remote(place: object) -> bool:
    return str(place).startswith(S3)


def resolve(location: str | os.PathLike[str]) -> str:
    """Return the place that a user's path or address names."""
    text = os.fspath(location)
    if "://" not in text:
        return str(Path(text).expanduser().resolve())
    # Neither message repeats the text, which may hold a secret.
    require(is_remote(text), f"Name a path on this machine or an s3:// address, not {text.partition('://')[0]}://.")
    require(
        re.fullmatch(r"s3://[\w.-]+(/[^?]*)?", text),
        "An address is s3://BUCKET/FOLDER, with no credentials or options in it. Give those in the environment: "
        "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, AWS_ENDPOINT_URL.",
    )
    return text.rstrip("/")


def output_path(out: str | os.PathLike[str], store: str | None) -> Path:
    """Return the absolute path for a file or folder that a command is to write, outside the store at `store`.

    Whether what is already there may be replaced is left to the caller.
    """
    require("://" not in os.fspath(out), "The output must be a path on this machine, not an address.")
    path = Path(out).expanduser().resolve()
    require(store is None or not path.is_relative_to(store), f"{out} is inside the store. Choose another path.")
    require(path.parent.is_dir(), f"The folder {path.parent} does not exist. Make it, or choose another path.")
    require(os.access(path.parent, os.W_OK), f"{path.parent} is not writable. Choose another path.")
    return path


def is_writable(folder: str) -> bool:
    """Return whether a folder can be written to or, if it is not there, made. S3 can't tell without trying."""
    if is_remote(folder):
        return True
    return os.access(next(path for path in (Path(folder), *Path(folder).parents) if path.exists()), os.W_OK)


def require_writable(store: str) -> None:
    """Refuse a read-only store before any work is done."""
    require(
        is_writable(store),
        f"{store} is read-only, and this command writes to the store. Name a writable one, or a copy, with --store.",
    )


def is_full_disk(error: BaseException) -> bool:
    """Return whether an error is from a full disk or quota. Lance's have no error number, so it goes by the words."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def lance_options(place: str) -> dict[str, str] | None:
    """Return what Lance needs to reach the same server as we do. It finds the credentials itself."""
    endpoint = _endpoint() if is_remote(place) else None
    return {"aws_endpoint": endpoint, "allow_http": str(endpoint.startswith("http:")).lower()} if endpoint else None


def require_bucket(place: str) -> None:
    bucket = place.removeprefix(S3).partition("/")[0]
    try:
        found = is_folder(S3 + bucket)
    except OSError as error:
        raise NslabelsError(
            f"Can't reach {S3}{bucket}: {first_line(error)} Check the AWS credentials, region and endpoint."
        ) from None
    require(found, f"There is no bucket {bucket}. Create it, or check the name and AWS_ENDPOINT_URL.")


def is_folder(place: str) -> bool:
    return _info(place).type.name == "Directory" if is_remote(place) else os.path.isdir(place)


def is_file(place: str) -> bool:
    return _info(place).is_file if is_remote(place) else os.path.isfile(place)


def stamp(place: str) -> tuple[int, int]:
    """Return a file's size, and when it was written in nanoseconds."""
    if not is_remote(place):
        stat = os.stat(place)
        return stat.st_size, stat.st_mtime_ns
    info = _info(place)
    if not info.is_file:
        raise FileNotFoundError(2, os.strerror(2), place)
    return _item("", info)[1:]


def children(folder: str) -> list[str]:
    from pyarrow import fs

    system, path = _system(folder)
    return [info.base_name for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True))]


def items(folder: str) -> list[Item]:
    """List every file below a folder, in name order."""
    from pyarrow import fs

    system, path = _system(folder)
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sorted(_item(info.path[len(path) + 1 :], info) for info in found if info.is_file)


@contextmanager
def reading(place: str) -> Iterator[Any]:
    """Open a binary file that has `size()`."""
    system, path = _system(place)
    with system.open_input_file(path) as file:
        yield file


def read(place: str) -> bytes:
    with reading(place) as file:
        return bytes(file.read())


def digest(place: str, hasher: Any = xxhash.xxh3_128) -> str:
    state = hasher()
    with reading(place) as file:
        while block := file.read_buffer(_BLOCK):
            state.update(block)
    return str(state.hexdigest())


def write(place: str, data: bytes | memoryview) -> None:
    """Replace a file whole or not at all, and return only when that is on disk."""
    if is_remote(place):
        system, path = _system(place)
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(data)
        return
    target = Path(place)
    new = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(data)
        sync(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    sync(target.parent, *(folder.parent for folder in new))


def sync(*paths: str | Path) -> None:
    """Flush files and folders to disk. S3 has done so by the time that it answers."""
    for path in paths:
        if not is_remote(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def remove(folder: str) -> None:
    system, path = _system(folder)
    with suppress(FileNotFoundError):
        system.delete_dir(path)


def remove_file(place: str) -> None:
    system, path = _system(place)
    with suppress(FileNotFoundError):
        system.delete_file(path)


def download(place: str, target: Path) -> None:
    """Copy a file that never changes. A large one on the same disk is linked instead."""
    target.unlink(missing_ok=True)  # it may be a link to the original
    if not is_remote(place) and os.path.getsize(place) > _LINKED_FROM:
        with suppress(OSError):
            return os.link(place, target)
    with reading(place) as source, target.open("wb") as file:
        shutil.copyfileobj(source, file, _BLOCK)


def cache_folder() -> Path:
    """Return the folder in the user's cache for what can be fetched or computed again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nslabels")


def local_copy(folder: str, names: list[str], key: str) -> Path:
    """Return the folder itself, or a cached copy of these files. `key` must change whenever they do."""
    if not is_remote(folder):
        return Path(folder)
    home = cache_folder()
    copy = home / xxhash.xxh3_128_hexdigest(key.encode())
    if not copy.is_dir():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            for name in names:
                download(f"{folder}/{name}", draft / name)
            sync(*draft.iterdir())
            with suppress(OSError):  # another process has just made it
                draft.rename(copy)
    return copy


def _item(name: str, info: Any) -> Item:
    # S3 lists a time to the millisecond, but states a single file's to the second.
    return Item(name, info.size, info.mtime_ns // 10**9 * 10**9)


def _info(place: str) -> Any:
    system, path = _system(place)
    return system.get_file_info(path)


def _endpoint() -> str | None:
    return next(filter(None, map(os.environ.get, ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])), None)


def _system(place: str) -> tuple[Any, str]:
    from pyarrow import fs

    if not is_remote(place):
        return fs.LocalFileSystem(), place
    path = place.removeprefix(S3)
    return _client(*server_of(path.partition("/")[0]), os.getpid()), path


def server_of(bucket: str) -> tuple[str | None, str]:
    """Return the address of a bucket's server, unless that is AWS, and its region."""
    endpoint = _endpoint()
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return endpoint, region or ("us-east-1" if endpoint else _region_of(bucket))


@cache
def _region_of(bucket: str) -> str:
    from pyarrow import fs

    return str(fs.resolve_s3_region(bucket))


@cache
def _client(endpoint: str | None, region: str, process: int) -> Any:
    """Return a client for each `process`, since a forked child must not share its parent's connections."""
    from pyarrow import fs

    return fs.S3FileSystem(region=region, endpoint_override=endpoint, allow_delayed_open=True)
