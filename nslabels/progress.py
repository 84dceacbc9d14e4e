"""How commands report while they work. They print nothing themselves, except in a notebook."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic

from nslabels.errors import printable

_NOTEBOOK_SECONDS = 0.5  # between updates


@dataclass(frozen=True)
class Progress:
    """`done` of `total` images of `task` are finished."""

    task: str
    done: int
    total: int | None  # None while it is not known
    detail: str = ""


@dataclass(frozen=True)
class Notice:
    """Something that the user should know. It is also in the result's `notes`."""

    text: str


Callback = Callable[[Progress | Notice], None]


@dataclass
class Reporter:
    """Passes events to the caller's callback, and keeps the notices for the result."""

    callback: Callback | None = None
    notes: list[str] = field(default_factory=list)

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self.notes.append(event.text)
        if self.callback:
            self.callback(event)

    def advance(self, task: str, done: int, total: int | None, detail: str = "") -> None:
        self(Progress(task, done, total, detail))

    def note(self, text: str) -> None:
        self(Notice(text))


class Rates:
    """Works out each task's rate and the time left. One task may run in the middle of another."""

    def __init__(self) -> None:
        self._begun: dict[str, tuple[float, int]] = {}  # when each task began, and how much was done then

    def describe(self, event: Progress, now: float) -> str:
        """Return how far the event's task has come, how fast it goes, and how long it still needs."""
        began, before = self._begun.setdefault(event.task, (now, event.done))
        if event.done == event.total:
            del self._begun[event.task]
        text = f"{event.done:,}" + (f"/{event.total:,}" if event.total else "")
        if rate := (event.done - before) / max(now - began, 1e-9):
            left = f"{timedelta(seconds=round((event.total - event.done) / rate))} left" if event.total else ""
            text += f"  {rate:,.{int(rate < 100)}f} images/s  {left}  {printable(event.detail)}"
        return text


class NotebookProgress:
    """The callback of a command that is called in a notebook with none: a line of progress, and each notice."""

    def __init__(self) -> None:
        self._rates = Rates()
        self._shown = monotonic()
        self._width = 0  # of the line that is on show

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self._show("")
            print(printable(event.text), file=sys.stderr)
            return
        line = f"{printable(event.task)}: {self._rates.describe(event, monotonic())}"
        if event.done == event.total:
            self._show("")
        elif monotonic() - self._shown >= _NOTEBOOK_SECONDS:
            self._show(line)
            self._shown = monotonic()

    def _show(self, line: str) -> None:
        if line or self._width:
            print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
