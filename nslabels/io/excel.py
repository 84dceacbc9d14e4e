"""The rows of an Excel workbook, as the text that its cells show."""

import re
import warnings
from datetime import datetime, time
from typing import Any

from nslabels.errors import NslabelsError, first_line
from nslabels.io.headers import Row
from nslabels.io.text import InputFile

SUFFIXES = (".xlsx", ".xlsm")


def read_sheets(file: InputFile) -> dict[str, list[Row]]:
    """Return the rows that are not blank of each visible sheet, by its title."""
    import openpyxl  # slow to import

    try:
        with file.open_binary() as stream, warnings.catch_warnings(action="ignore"):  # of styles that it skips
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            return {sheet.title: _rows(sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # the library raises many kinds
        raise NslabelsError(f"Can't read {file.path} as an Excel workbook: {first_line(error)}") from None


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
    rows = [(number, list(map(_text, cells))) for number, cells in enumerate(sheet.iter_rows(), 1)]
    return [row for row in rows if any(row[1])]


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # an id shown with leading zeros
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value).strip()
