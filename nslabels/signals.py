"""Stopping on a signal: late enough to save the work in hand, and even from native code that never returns."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

# After SIGTERM: how long the main thread has to notice it, and then to clean up, before the process is ended anyway.
_NOTICE_SECONDS = 2.0
_CLEAN_UP_SECONDS = 20.0

_process_is_ours = threading.Event()
_exiting = threading.Event()
_interrupts: list[Callable[[], object]] = []


def exit_by_exception(number: int, _: object) -> NoReturn:
    """Handle SIGTERM as Python handles Ctrl-C, so that started ranks and temporary files go too."""
    _exiting.set()
    _interrupt_all()
    sys.exit(128 + number)


@contextmanager
def interruptible(interrupt: Callable[[], object]) -> Iterator[None]:
    """Let a signal stop DuckDB, which would otherwise finish its statement and then raise an error of its own."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    takes_ctrl_c = on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    _interrupts.append(interrupt)
    try:
        if takes_ctrl_c:
            signal.signal(signal.SIGINT, _keyboard_interrupt)
        yield
    except RuntimeError as error:
        if str(error) != "Query interrupted":
            raise
        raise SystemExit(128 + signal.SIGTERM) if _exiting.is_set() else KeyboardInterrupt from None
    finally:
        if takes_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _interrupts.remove(interrupt)
        interrupt()  # closing would wait for a statement that an unread stream has left running


def _keyboard_interrupt(*_: object) -> NoReturn:
    _interrupt_all()
    raise KeyboardInterrupt


def _interrupt_all() -> None:
    for interrupt in list(_interrupts):
        with suppress(Exception):  # its connection has just closed
            interrupt()


def own_process() -> None:
    """Declare that this process only runs one command, and so may be ended abruptly. Every commit survives that.

    Python runs a signal's handler only when the main thread is back from native code. So a thread interrupts DuckDB,
    and ends the process if SIGTERM has not. It leaves `DeferredSignals` all the time that it needs.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a child's signals are not ours
    threading.Thread(target=_watch_signals, args=(reading,), daemon=True).start()
    _process_is_ours.set()


def abort_if_own_process(message: str) -> None:
    """Print an error and end the process at once, from any thread. Inside a user's program, do nothing."""
    if _process_is_ours.is_set():
        print(f"Error: {message}", file=sys.stderr, flush=True)
        os._exit(1)


def _watch_signals(pipe: int) -> None:
    while True:
        number = os.read(pipe, 1)[0]
        handler = signal.getsignal(number)
        if handler in (exit_by_exception, _keyboard_interrupt):
            _interrupt_all()
        if handler is exit_by_exception or _exiting.is_set():
            if _exiting.wait(_NOTICE_SECONDS):
                time.sleep(_CLEAN_UP_SECONDS)
            os._exit(128 + signal.SIGTERM)


class DeferredSignals:
    """Holds Ctrl-C and SIGTERM back: a first signal only sets `asked`, and a second takes effect at once."""

    def __init__(self) -> None:
        self.asked: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        self.obey()

    def obey(self) -> None:
        """Let the signal do what it would have done, which is usually to raise or to end the process."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number = self.asked
        self.asked = None
        if number:
            signal.raise_signal(number)

    def _catch(self, number: int, _: object) -> None:
        is_second = self.asked is not None
        self.asked = number
        if is_second:
            self.obey()
