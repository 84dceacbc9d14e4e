"""Opening text files and parsing JSON, with errors that a user can act on."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from nslabels.errors import NslabelsError, first_line

# A larger file was written by a program, not a spreadsheet, so it is streamed as UTF-8.
_MAX_SPREADSHEET_BYTES = 64 << 20


@dataclass(frozen=True)
class InputFile:
    """A file to read: the one at `path`, or `data` if it came from an archive or from S3."""

    path: Path
    data: bytes | None = None

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def open_binary(self) -> BinaryIO:
        return self.path.open("rb") if self.data is None else io.BytesIO(self.data)

    @cached_property
    def encoding(self) -> str:
        """The name of the file's codec: UTF-8, UTF-16, or what Excel calls CSV."""
        import ftfy  # slow to import

        with self.open_binary() as file:
            if file.seek(0, io.SEEK_END) > _MAX_SPREADSHEET_BYTES:
                return "utf-8"
            file.seek(0)
            return ftfy.guess_bytes(file.read())[1]

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the file past any byte-order mark, with its line endings as they are."""
        try:
            with io.TextIOWrapper(self.open_binary(), self.encoding, newline="") as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise NslabelsError(f"{self.path} can't be read as text. Save it again as UTF-8.") from None

    def read_text(self) -> str:
        with self.open_text() as file:
            return file.read()

    def read_json(self) -> Any:
        try:
            return parse_json(self.read_text())
        except ValueError as error:
            raise NslabelsError(f"Can't read {self.path} as JSON: {first_line(error)}.") from None


def parse_json(text: str | bytes) -> Any:
    """Return the value of a JSON text. Raises ValueError, also for one that is nested too deeply."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
