"""The one error that users should see, and help with wording it."""

from collections.abc import Iterable


class NslabelsError(Exception):
    """A problem that the user can mend. The message gives the cause and the mend."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise NslabelsError(message)


def listing(names: Iterable[object], most: int = 10) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def first_line(error: BaseException) -> str:
    """What a library's error says, without the pages of advice that can follow."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
