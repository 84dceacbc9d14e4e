"""The command line. A command parses its arguments, calls the function of the same name, and renders the result."""

import signal
import sys

from nslabels.cli.startup import quicken
from nslabels.errors import NslabelsError, redacted


def script() -> None:
    """`main`, in a process of its own."""
    quicken("".join(sys.argv[1:2]))
    main()


def main() -> None:
    from nslabels.cli.commands import app

    # Leave by an exception, as on Ctrl-C, so that started ranks and temporary files go too.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="nslabels")
    except (NslabelsError, OSError) as error:
        full = "No space left" in str(error) or "quota exceeded" in str(error)
        mend = " Free some space, and run the same command again to carry on." * full
        print(f"Error: {redacted(str(error))}{mend}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)
