"""Where users' SQL runs: under caps on time and memory that grow with the store, with its errors made ours."""

import math
import os
import re
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import duckdb
import pyarrow as pa

from nslabels.errors import NslabelsError, first_line, require
from nslabels.relations.definitions import RELATIONS
from nslabels.signals import abort_if_own_process
from nslabels.store.connection import Connection, connect, working_memory
from nslabels.store.images import Images
from nslabels.threads import cores

_SECONDS_VARIABLE = "NSLABELS_SQL_SECONDS"
_MEMORY_VARIABLE = "NSLABELS_SQL_GB"
_BASE_SECONDS = 15
_ROWS_A_SECOND = 50_000  # a scan does hundreds of times more, which leaves room for joins and sorts
_BASE_BYTES = 512 << 20
_BYTES_A_THREAD = 32 << 20
_BYTES_A_ROW = 400
_BYTES_A_PROBABILITY = 16
# DuckDB does not count the values that it is building, so the process may grow by this many times its cap.
_OVERSHOOT = 2
_SPILL_RATIO = 4  # of the cap on disk to that on memory
_TICK_SECONDS = 0.05
_STOP_SECONDS = 2  # that an interrupted statement has to stop


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int  # bytes

    @property
    def too_slow(self) -> str:
        return (
            f"was stopped after {self.seconds:,.0f} s, the limit for a store of this size. Look for an endless "
            f"recursion or a join with no condition, or set {_SECONDS_VARIABLE} higher."
        )

    @property
    def too_large(self) -> str:
        return (
            f"needs more than {self.memory / 1e9:,.1f} GB of memory, the limit for a store of this size. "
            f"Ask for less, or set {_MEMORY_VARIABLE} higher."
        )


def limits_for(images: Images) -> Limits:
    """Return caps that no reasonable statement over this store comes near, unless the environment sets others."""
    iterations = images.store.complete_iterations()
    rows = images.count + sum(iteration.images for iteration in iterations)
    probabilities = sum(iteration.images * iteration.top_k for iteration in iterations)
    memory = _BASE_BYTES + _BYTES_A_THREAD * cores() + _BYTES_A_ROW * rows + _BYTES_A_PROBABILITY * probabilities
    return Limits(
        seconds=_from_environment(_SECONDS_VARIABLE, _BASE_SECONDS + rows / _ROWS_A_SECOND),
        memory=int(1e9 * _from_environment(_MEMORY_VARIABLE, memory / 1e9)),
    )


@contextmanager
def sandbox(images: Images, subject: str, *, streaming: bool = False) -> Iterator[Connection]:
    """Yield a connection for a user's SQL. `subject`, such as "The predicate", begins its error messages.

    When `streaming`, joins and sorts spill to disk early, unless the environment says how much memory to use.
    """
    limits = limits_for(images)
    held = limits
    if streaming and not os.environ.get(_MEMORY_VARIABLE):
        held = replace(limits, memory=min(limits.memory, working_memory()))
    with (
        connect(memory_limit=held.memory, max_temp_directory_size=_SPILL_RATIO * limits.memory) as db,
        _Watchdog(db, limits, subject) as watchdog,
    ):
        try:
            yield db
        except (duckdb.Error, pa.ArrowException, OSError, MemoryError, OverflowError, RecursionError) as error:
            if watchdog.timed_out:
                raise NslabelsError(f"{subject} {limits.too_slow}") from None
            # An error in a streamed result comes through Arrow as an OSError. Only its words show it to be DuckDB's.
            if isinstance(error, OSError) and not re.match(r"[\w ]+ Error: ", str(error)):
                raise
            if isinstance(error, MemoryError) or "Out of Memory" in first_line(error):
                raise NslabelsError(f"{subject} {held.too_large}") from None
            raise NslabelsError(f"{subject} failed. {_explanation(error)}") from None


def _explanation(error: BaseException) -> str:
    if isinstance(error, duckdb.CatalogException) and "Table" in str(error):
        return f"{first_line(error)} The relations are: {', '.join(RELATIONS)}."
    if isinstance(error, OverflowError | RecursionError):
        return f"A value can't be shown ({first_line(error)}). Cast it to VARCHAR."
    return str(error).strip()


class _Watchdog:
    """Interrupts a connection that has run out of time.

    One huge value, as from `range` or `repeat`, can't be interrupted. Only the command line, by ending, can stop that.
    """

    def __init__(self, db: Connection, limits: Limits, subject: str) -> None:
        self.timed_out = False
        self._db = db
        self._limits = limits
        self._subject = subject
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "_Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()

    def _watch(self) -> None:
        limits = self._limits
        wall = time.monotonic()
        processor = time.process_time()
        memory = _peak_memory()
        while not self._finished.wait(_TICK_SECONDS):
            # Time spent waiting, for a pager, a bucket or a busy machine, does not count.
            spent = min(time.monotonic() - wall, time.process_time() - processor)
            if _peak_memory() - memory > _OVERSHOOT * limits.memory:
                abort_if_own_process(f"{self._subject} {limits.too_large}")
            if spent > limits.seconds:
                self.timed_out = True
                self._db.interrupt()
            if spent > limits.seconds + _STOP_SECONDS:
                abort_if_own_process(f"{self._subject} {limits.too_slow}")


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    require(0 < value < math.inf, f"{variable} must be a number above 0, not {text!r}.")
    return value
