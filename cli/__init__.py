"""The command line. A command parses its arguments, calls the function of the same name, and renders the result."""

import sys

from nslabels.cli.commands import app
from nslabels.errors import NslabelsError


def main() -> None:
    try:
        app(prog_name="nslabels")
    except (NslabelsError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
