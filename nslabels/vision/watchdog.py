"""Ending a job on every rank once one has died, failed or been interrupted, with that rank's own error.

A rank's main thread may be waiting for a peer that will never answer. So each rank has a thread that swaps its state
with the others twice a second, over a process group of its own, and that stops the main thread when it must.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, NamedTuple

from torch import distributed

from nslabels.errors import NslabelsError, first_line

# Together these stay under the 30 s after which torchrun and most schedulers kill a process.
SAVE_SECONDS = 15.0  # for a job to save its work and stop, after Ctrl-C or SIGTERM
_UNWIND_SECONDS = 2.0  # for the main thread to notice by itself
_EXIT_SECONDS = 10.0  # for it to obey, after which the process ends where it is
_BEAT_SECONDS = 0.5
_WAKE = signal.SIGUSR2
CARRY_ON = "Run the same command again to carry on."


class _State(NamedTuple):
    finished: bool
    error: str | None


class _Stop(BaseException):
    """Raised in the main thread. It is no `Exception`, so that no fallback takes it for a failure of its own."""


class Watchdog:
    """Watches over a job while it is entered. Every rank enters one, and leaves it once all have finished.

    `abort` must release a thread that waits for a GPU collective. `explain_loss` says which rank has died, and how.
    """

    def __init__(
        self,
        rank: int,
        group: distributed.ProcessGroup,
        *,
        abort: Callable[[], None],
        explain_loss: Callable[[], str],
        save_seconds: float,
    ) -> None:
        self._rank = rank
        self._group = group
        self._abort = abort
        self._explain_loss = explain_loss
        self._save_seconds = save_seconds
        self._error: str | None = None  # this rank's own
        self._cause: str | None = None  # why the job ends, unless it is for `_error`
        self._left = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._thread = threading.Thread(target=self._watch, name="nslabels watchdog", daemon=True)
        self._stack = ExitStack()
        self._signals: int | None = None  # a pipe with the number of each signal that has arrived
        self._interrupted: tuple[float, str] | None = None

    def __enter__(self) -> None:
        if self._on_main_thread:
            self._signals = self._stack.enter_context(_signal_pipe())
            self._stack.callback(signal.signal, _WAKE, signal.signal(_WAKE, self._stop_main_thread))
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not isinstance(error, _Stop):
            self._error = f"Rank {self._rank} {_describe(error)}"
        self._left.set()
        with self._stack:
            # The others hear of the error before this rank's connections close, so they never take it for a death.
            self._thread.join(None if error is None else _EXIT_SECONDS)
        # Gloo and NCCL raise RuntimeErrors when a peer has gone.
        if self._cause and isinstance(error, _Stop | RuntimeError):
            raise NslabelsError(self._cause) from error

    def _watch(self) -> None:
        self._cause = self._wait_for_trouble()
        if self._cause is None or self._left.wait(_UNWIND_SECONDS):
            return
        # Aborting can block, and nothing may keep this thread from the last resort below.
        threading.Thread(target=self._abort, daemon=True).start()
        if self._on_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
        if not self._left.wait(_EXIT_SECONDS):
            print(f"Error: {self._cause}", file=sys.stderr, flush=True)
            os._exit(1)

    def _wait_for_trouble(self) -> str | None:
        """Return why the job must end; or None, once all ranks have finished or this one has left with its error."""
        while True:
            left = self._left.is_set()
            mine = _State(left, self._error if left else self._overdue_interrupt())
            states: list[Any] = [None] * self._group.size()
            try:
                distributed.all_gather_object(states, mine, self._group)
            except RuntimeError:
                return self._explain_loss()
            if mine.error:
                return None if left else mine.error
            if error := next((state.error for state in states if state.error), None):
                return str(error)
            if all(state.finished for state in states):
                return None
            self._left.wait(_BEAT_SECONDS)

    def _overdue_interrupt(self) -> str | None:
        """Return this rank's error if it was interrupted, and the job has had its time to save."""
        if self._signals is not None and self._interrupted is None:
            with suppress(BlockingIOError):
                for number in {signal.SIGINT, signal.SIGTERM}.intersection(os.read(self._signals, 256)):
                    self._interrupted = time.monotonic(), signal.Signals(number).name
        if self._interrupted and time.monotonic() - self._interrupted[0] >= self._save_seconds:
            return f"Rank {self._rank} was interrupted by {self._interrupted[1]}. {CARRY_ON}"
        return None

    def _stop_main_thread(self, *_: object) -> None:
        if self._cause and not self._left.is_set():
            raise _Stop


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return f"was interrupted. {CARRY_ON}"
    if isinstance(error, NslabelsError | OSError):
        return f"stopped: {first_line(error)}"
    return f"stopped with {type(error).__name__}: {first_line(error)}"


@contextmanager
def _signal_pipe() -> Iterator[int]:
    """Yield a pipe that Python writes each signal's number to, whichever handler it has and whenever that runs."""
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield reading
    finally:
        signal.set_wakeup_fd(before)
        os.close(reading)
        os.close(writing)
