"""How commands report while they work, without printing."""

from collections.abc import Callable
from dataclasses import dataclass, field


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
