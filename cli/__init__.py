"""The command line. A command parses its arguments, calls the function of the same name, and renders the result."""

import atexit
import gc
import os
import signal
import sys

from nslabels import fs, signals
from nslabels.errors import NslabelsError, printable, redacted

_SQL_ONLY = ("status", "sql", "query", "drift")


class _NoPandas:
    """An import hook that hides pandas. Arrow imports it if it can, only to ask whether a value is one of its types."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def script() -> None:
    """Run `main` in a process of its own, with shorter imports. They are most of what a small command takes."""
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    command = "".join(sys.argv[1:2])
    if command in _SQL_ONLY:
        sys.meta_path.insert(0, _NoPandas)
    signals.own_process()
    atexit.register(_exit_at_once)  # first, so that it runs after the libraries' own handlers
    try:
        main()
    except BaseException as stop:
        if command != "predict" or not isinstance(stop, SystemExit) or stop.code:
            atexit.unregister(_exit_at_once)
        raise


def _exit_at_once() -> None:
    """End a successful `predict` without freeing torch's modules, which is a quarter of its time for one image."""
    sys.stdout.flush()
    os._exit(0)


def main() -> None:
    """Run the command in `sys.argv`, and turn an error that the user can fix into one message."""
    from nslabels.cli.commands import app

    before = signal.signal(signal.SIGTERM, signals.exit_by_exception)
    try:
        app(prog_name="nslabels")
    except (NslabelsError, OSError) as error:
        message = printable(redacted(str(error)))
        if fs.is_full_disk(error):
            message += " Free some space, and run the same command again to carry on."
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)
