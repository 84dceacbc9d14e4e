"""Running parts in processes of their own before a deadline, and keeping each result as it comes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_CLEAN_UP_SECONDS = 10
_MAX_OUTPUT = 50_000  # characters, from the end


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Callable[[float], Sequence[object]]  # Python's, given the seconds that the part has
    limit: float  # seconds
    needs: float  # with fewer seconds than this it is not started


class Runner:
    """Each part ends as `passed`, `failed` or `timed out`; or it had `no time`, and is left for the next run."""

    def __init__(self, file: Path, folder: Path, environment: dict[str, str], deadline: float) -> None:
        self._file = file
        self._folder = folder
        self._environment = environment | {"PYTHONUNBUFFERED": "1"}
        self._deadline = deadline - _CLEAN_UP_SECONDS
        self._lock = threading.Lock()
        self._running: set[int] = set()
        self._results: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}

    @property
    def ended(self) -> set[str]:
        return {name for name, result in self._results.items() if result["status"] != "no time"}

    @property
    def ok(self) -> bool:
        return all(self._results[name]["status"] == "passed" for name in self.ended)

    def run(self, parts: list[Part]) -> bool:
        """Run these parts side by side, and return whether all of them passed."""
        with ThreadPoolExecutor(max(1, len(parts))) as threads:
            try:
                return set(threads.map(self._run, parts)) <= {"passed"}
            finally:  # Ctrl-C does not reach them, since each is in a session of its own
                for group in list(self._running):
                    _kill(group)

    def _run(self, part: Part) -> str:
        started = time.monotonic()
        seconds = min(part.limit, self._deadline - started)
        if seconds < part.needs:
            self._record(part.name, {"status": "no time"})
            return "no time"
        arguments = list(map(str, part.arguments(seconds)))
        # A part that is killed leaves its files behind, so they go in a folder that is removed here.
        with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=self._environment | {"TMPDIR": temporary},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self._running.add(process.pid)
            try:
                status = "failed" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out" if seconds == part.limit else "no time"
            _kill(process.pid)
            process.wait()
            self._running.remove(process.pid)
            log.seek(0)
            output = log.read()[-_MAX_OUTPUT:]
            took = round(time.monotonic() - started, 1)
            self._record(part.name, {"status": status, "seconds": took, "arguments": arguments, "output": output})
        return status

    def _record(self, name: str, result: dict[str, Any]) -> None:
        with self._lock:
            if result["status"] != "no time" or name not in self.ended:
                self._results[name] = result
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.with_suffix(".tmp").write_text(json.dumps(self._results, indent=1))
            self._file.with_suffix(".tmp").replace(self._file)
            print(f"== {name}: {result['status']}\n{result.get('output', '')[-1200:]}", flush=True)


def _kill(group: int) -> None:
    """End a part with all the processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
