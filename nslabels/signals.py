"""Holding Ctrl-C and SIGTERM back until the work in hand has been saved."""

import signal
import threading
from typing import Any


class DeferredSignals:
    """While this is entered, the first signal only sets `asked`. A second takes effect at once."""

    def __init__(self) -> None:
        self.asked: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        self.obey()

    def obey(self) -> None:
        """Let the signal do what it would have done, which is usually to raise or to end the process."""
        while self._before:
            signal.signal(*self._before.popitem())
        number, self.asked = self.asked, None
        if number:
            signal.raise_signal(number)

    def _catch(self, number: int, _: object) -> None:
        again, self.asked = self.asked, number
        if again:
            self.obey()
