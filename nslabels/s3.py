"""Reading and listing the many images of a bucket.

Arrow's client, which serves the store's own few files, asks twice for each file and holds a whole listing in memory.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from nslabels import fs

# With waits that double, this rides out about a minute of throttling. The other modes share one allowance of retries,
# which our threads together would spend in seconds.
_RETRIES = {"mode": "legacy", "total_max_attempts": 8}
_making_client = threading.Lock()


def read(place: str, check_size: Callable[[int], None]) -> bytes:
    """Return a file's bytes in one request. `check_size` may refuse it before they arrive."""
    with _request(place) as (client, bucket, key):
        reply = client.get_object(Bucket=bucket, Key=key)
        with closing(reply["Body"]) as body:
            check_size(reply["ContentLength"])
            return bytes(body.read())


def walk(folder: str) -> Iterator[fs.Item]:
    """Yield every file below a folder in name order, as the listing arrives."""
    with _request(folder) as (client, bucket, key):
        prefix = key and f"{key}/"
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for file in page.get("Contents", ()):
                if not file["Key"].endswith("/"):  # which marks a folder
                    seconds = int(file["LastModified"].timestamp())  # as `fs.stamp` gives it
                    yield fs.Item(file["Key"][len(prefix) :], file["Size"], seconds * 10**9)


@contextmanager
def _request(place: str) -> Iterator[tuple[Any, str, str]]:
    """Yield the client, bucket and key for a place, and raise the client's errors as the system's."""
    bucket, _, key = place.removeprefix(fs.S3).partition("/")
    try:
        with _making_client:
            client = _client(*fs.server_of(bucket), os.getpid())
        yield client, bucket, key
    except ClientError as error:
        code = error.response["Error"].get("Code")
        if code == "NoSuchKey":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place) from None
        raise OSError(f"S3 answered {code} for {place}.") from None
    except BotoCoreError as error:
        raise OSError(str(error)) from None


@cache
def _client(endpoint: str | None, region: str, process: int) -> Any:
    """Return a client for each `process`, since a forked child must not share its parent's connections."""
    session = boto3.Session()
    signature = None if session.get_credentials() else UNSIGNED  # a public bucket needs none
    config = Config(retries=dict(_RETRIES), max_pool_connections=fs.READERS, signature_version=signature)
    return session.client("s3", region, endpoint_url=endpoint, config=config)
