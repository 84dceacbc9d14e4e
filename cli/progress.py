"""Progress and notices, on stderr."""

import sys
from time import monotonic

from rich import progress
from rich.console import Console

from nslabels.errors import printable
from nslabels.progress import Notice, Progress, Rates

_LOG_SECONDS = 15


class ProgressBars:
    """A progress callback: a live bar on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not sys.stderr.isatty(),
        )
        self._row = self._bar.add_task("", figures="", visible=False)
        self._rates = Rates()
        self._logged: dict[str, float] = {}  # when each task under way was last written to the log

    def __enter__(self) -> "ProgressBars":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self._console.print(printable(event.text))
            return
        now = monotonic()
        logged = self._logged.setdefault(event.task, now)
        figures = self._rates.describe(event, now)
        finished = event.done == event.total
        self._bar.update(
            self._row,
            description=printable(event.task),
            completed=event.done,
            total=event.total,
            figures=figures,
            visible=not finished,
        )
        if self._bar.disable and now - logged > _LOG_SECONDS:
            self._console.print(f"{printable(event.task)}: {figures}".rstrip())
            self._logged[event.task] = now
        if finished:
            del self._logged[event.task]
