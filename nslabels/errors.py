"""The one error that users should see, and help with wording it."""

import os
import re
from collections.abc import Iterable

_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SINGULAR_VERBS = {"are": "is", "were": "was", "have": "has"}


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


def counted(count: int, noun: str, verb: str = "") -> str:
    """Return such as "1 step", "2,000 steps" or "1 row is". Give the noun in the singular, the verb in the plural."""
    if count != 1:
        noun = re.sub(r"(?<=[^aeiou])y$", "ie", noun) + ("es" if noun.endswith("s") else "s")
    elif verb:
        verb = _SINGULAR_VERBS.get(verb, f"{verb}s")
    return f"{count:,} {noun} {verb}".rstrip()


def first_line(error: BaseException) -> str:
    """What a library's error says, without the pages of advice that can follow."""
    return next(iter(redacted(str(error)).strip().splitlines()), type(error).__name__)


def printable(text: str) -> str:
    """Return text with its control codes spelt out, so that a name can't drive the terminal. Line breaks stay."""
    return _CONTROL_CODES.sub(lambda found: repr(found[0])[1:-1], text)


def redacted(text: str) -> str:
    """Without credentials: an S3 server's XML reply can repeat the signed request."""
    text = re.sub(r"<\?xml.*?<Code>(\w+)</Code>.*", r"\1", text, flags=re.DOTALL).partition("<?xml")[0]
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if len(secret := os.environ.get(name, "")) >= 8:
            text = text.replace(secret, f"${name}")
    return text
