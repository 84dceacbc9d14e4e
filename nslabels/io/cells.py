"""Text in cells: what it means when read, and how it stays text when a spreadsheet opens it."""

import re
import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import require

_FORMULA = r"[=+@\t\r-](?s:.*)"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*"
# What a spreadsheet would turn into another number, a date or a time.
_REWRITTEN = (
    rf"0\d+(?:\.\d+)?|\d{{12,}}|\d+\.\d*0|[\d.]+[eE][+-]?\d+|\d+(?:[-/:]\d+)+|\d+\.\d+\.\d+|\d+(?:,\d+)+|[\d.]+%"
    rf"|{_MONTH}[ -]?\d+|\d+[ -]{_MONTH}"
)
_PLAIN_NUMBER = r"-[1-9]\d{0,10}"
# Text that starts with apostrophes gets one more, so that reading it back is exact.
FORMULAS = f"'*(?:{_FORMULA})"
RISKS = f"'*(?:{_FORMULA}|{_REWRITTEN})"

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SPREADSHEET_ERROR = re.compile(
    r"#(N/A|N/D|N/B|NV|\u041d/\u0414|GETTING_DATA|[¡¿]?[^\W\d_a-z]{3,}(/0)?[!?])|<NA>|Err:\d{3}"
)
_SPACES = re.compile(r"[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
# The joiners shape letters in Persian and Indic scripts and join emoji, so they go only beside ASCII or at an end.
_INVISIBLE = re.compile(
    r"[\xad\u034f\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
    r"|(?<![^\x00-\x7f])[\u200c\u200d]+|[\u200c\u200d]+(?![^\x00-\x7f])"
)
_COMPATIBILITY_FORMS = re.compile(r"[\ufb00-\ufb06\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uff9f]+")

_WHOLE = r"[-+]?(?:0|[1-9]\d{0,17})"
_REAL = rf"{_WHOLE}|(?:{_WHOLE}|-)?\.\d+(?:[eE][-+]?\d+)?|{_WHOLE}[eE][-+]\d+"
_ZONED_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z| ?UTC|[-+]\d\d(?::?\d\d)?)"
_IDENTIFIER = re.compile(
    r"version|firmware|release|(^|_)(ver|fw|rev|build|id|code|no|plot|lot|batch|group|site|section|patient)(_|$)"
)
_LOCAL_DATE = rf"\d{{1,2}}[-/. ](?:\d{{1,2}}|{_MONTH})[-/. ]\d{{2,4}}.*|\d{{4}}[/.]\d{{1,2}}[/.]\d{{1,2}}.*"


def guarded(cells: pa.Array, risks: str) -> pa.Array:
    """Return the cells with an apostrophe, the spreadsheets' own mark for text, before those that match `risks`."""
    risky = _matches(cells, risks)
    if not pc.any(risky).as_py():
        return cells
    marked = pc.and_not(risky, _matches(cells, _PLAIN_NUMBER))
    return pc.if_else(marked, pc.binary_join_element_wise("'", cells, ""), cells)


def unguarded(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, f"^'({RISKS})$", r"\1")


def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return any column of single values as text, with null for an empty cell."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    require(not pa.types.is_nested(column.type), f"A column holds {column.type} where each row needs a single value.")
    texts = column.cast(pa.string())
    return pc.if_else(pc.equal(texts, ""), None, texts)


def typed(cells: pa.ChunkedArray, name: str, where: str, notes: list[str]) -> pa.ChunkedArray:
    """Return the text column `name` as numbers, booleans or times with a zone, if all of it is and nothing is lost."""
    title = f"Column {name} of {where}"
    errors = [cell for cell in cells.filter(_matches(cells, "[#<].*|Err:.*")).unique().to_pylist() if is_error(cell)]
    cells = pc.if_else(pc.is_in(cells, pa.array(errors, pa.string())), None, cells)
    numbers = pc.if_else(_matches(cells, "nan|NaN"), None, cells)
    cells = numbers if _all(numbers, _REAL) else cells
    plain = _plain_digits(cells)
    if _all(plain, _WHOLE):
        return pc.utf8_ltrim(plain, "+").cast(pa.int64())
    if _all(cells, "(?i:true|false)"):
        return pc.equal(pc.utf8_lower(cells), "true")
    if _all(plain, _ZONED_TIME):
        with suppress(pa.ArrowInvalid):
            return pc.replace_substring_regex(plain, " ?UTC$", "Z").cast(pa.timestamp("us", "UTC"))

    dotted = pc.replace_substring(plain, ",", ".")
    may_be_thousands = _all(plain, r"[^,]*|[-+]?[1-9]\d{0,2},\d{3}")
    if _all(plain, _REAL) or (_all(dotted, _REAL) and _all(plain, r"[^.]*") and not may_be_thousands):
        changed = _changed_as_number(dotted, name)
        if changed is None:
            return dotted.cast(pa.float64())
        notes.append(f"{title} stays text, since {changed} would not be the same as a number.")
    elif _all(plain, _LOCAL_DATE):
        notes.append(f"{title} stays text, so it won't sort by date. Write dates like 2026-01-31.")
    elif not _all(plain, r"\d+") and pc.mean(_matches(dotted, _REAL).cast(pa.int8()), min_count=0).as_py() >= 0.5:
        odd = cells.filter(pc.invert(_matches(dotted, _REAL)))
        example = odd[0] if len(odd) else cells.filter(pc.match_substring(cells, ","))[0]
        notes.append(f"{title} stays text, since {example} is not plainly a number. Write numbers like -1234.5.")
    return cells


def _changed_as_number(cells: pa.ChunkedArray, name: str) -> str | None:
    """Return a cell that floating point would change: a long id, or a version such as 1.10."""
    distinct = cells.unique().drop_null()
    changed = distinct.filter(_matches(distinct, r"[-+]?\d{16,}"))
    if not len(changed):
        decimals = pc.utf8_length(pc.replace_substring_regex(distinct, r"^[^.]*\.?", "")).unique()
        if len(decimals) == 1 and not _IDENTIFIER.search(name):  # measurements, written to a fixed precision
            return None
        changed = distinct.filter(_matches(distinct, r"\d+\.\d+0"))
    return str(changed[0]) if len(changed) else None


def _matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _all(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(_matches(cells, pattern)).as_py())


def _plain_digits(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the cells with full-width digits and the typographer's minus as ASCII."""
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")


def fractions(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Read numbers written as 0.9, 0,9 or 90%. What is no number comes back as NaN."""
    if not pa.types.is_string(column.type) and not pa.types.is_large_string(column.type):
        with suppress(pa.ArrowException):
            return np.asarray(column.cast(pa.float64()).to_numpy(), np.float64)
        return np.full(len(column), np.nan)
    column = _plain_digits(column)
    percent = pc.ends_with(column, "%").fill_null(False).to_numpy()
    bare = pc.replace_substring(pc.utf8_trim_whitespace(pc.utf8_rtrim(column, "%")), ",", ".")
    numeric = _matches(bare, r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
    values: NDArray[np.float64] = pc.if_else(numeric, bare, None).cast(pa.float64()).to_numpy()
    return np.where(percent, values / 100, values)


def is_error(cell: str) -> bool:
    """Tell whether a cell is a spreadsheet's error, such as `#N/A`, in any of the common languages."""
    return bool(_SPREADSHEET_ERROR.fullmatch(cell))


def clean_name(text: str) -> str:
    """Return the one spelling of all those that look the same.

    Accents are composed, ligatures and full-width letters are plain, invisible characters are dropped, and any run
    of spaces is one plain space.
    """
    if not text.isascii():
        text = _COMPATIBILITY_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return _SPACES.sub(" ", text).strip()


def class_name(text: str) -> str:
    """Return the class that a folder's name or a cell stands for."""
    return clean_name(text)
