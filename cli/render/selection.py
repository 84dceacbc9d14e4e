"""What `query` selected, and the rows of `sql`."""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext
from itertools import chain, islice
from typing import TYPE_CHECKING

import pyarrow as pa

from nslabels.cli.output import (
    MAX_CLASSES,
    MAX_ROWS,
    Commands,
    escaped_stdout,
    percentages,
    print_table,
    short_path,
    with_interval,
)
from nslabels.errors import counted, require
from nslabels.io.cells import FORMULAS
from nslabels.io.table_writer import distinct, plain, write_csv, write_parquet
from nslabels.options.selection import SqlOptions

if TYPE_CHECKING:
    from nslabels.selection.query import Selection

_MAX_COUNTED = 100_000  # rows: a table is not worth computing to its end just to count it


def query(result: Selection) -> Commands:
    if result.explained:
        print(result.sql, end="")
        return []
    classes = result.classes
    if len(classes) > MAX_CLASSES:
        classes = classes.sort_by([("candidates", "descending")])
    print_table(with_interval(classes), most=MAX_CLASSES)
    if result.thresholds is not None:
        print("\nWith `conf > threshold` alone:")
        print_table(with_interval(percentages(result.thresholds, "coverage")))
        print()
    print(
        f"{result.candidates:,} of {result.pool:,} pool images in iteration {result.iteration} are candidates. "
        f"Left out beforehand: {counted(result.leaks, 'copy')} of labelled, val or test images, "
        f"and {counted(result.copies, 'copy')} within the pool."
    )
    size = f"{counted(result.images, 'image')}, {counted(result.samples, 'sample')} with repeats"
    if result.path is None:
        print(f"Dry run, so nothing was written. The manifest would have {size}.")
        return []
    print(f"Wrote manifest {result.manifest} to {short_path(result.path)}: {size}.")
    return [["train", short_path(result.path)]]


def print_sql(options: SqlOptions, *, as_json: bool) -> None:
    """Print a statement's rows as they are computed, so that memory does not grow with the result."""
    from nslabels.relations.sql import stream

    is_parquet = options.format == "parquet" and not as_json
    require(not (is_parquet and sys.stdout.isatty()), "Parquet is binary. Send it to a file: add `> result.parquet`.")
    with stream(options) as unread:
        # Most errors come with the first batch, and should come before any output.
        rows = pa.RecordBatchReader.from_batches(unread.schema, chain(list(islice(unread, 1)), unread))
        if is_parquet:
            write_parquet(rows, sys.stdout.buffer)
            return
        rows = rows.cast(pa.schema(map(_printable_field, rows.schema)))
        if as_json:
            print(f'{{"columns": {json.dumps(distinct(rows.schema.names))}, "rows": ', end="")
            _print_json_rows(rows, end="}\n")
        elif options.format == "json":
            _print_json_rows(rows, end="\n")
        elif options.format == "csv":
            # In a file or a pipe, CSV is data, and keeps every character.
            with escaped_stdout() if sys.stdout.isatty() else nullcontext():
                write_csv(rows, sys.stdout, FORMULAS)
        else:
            with escaped_stdout():
                _print_first_rows(rows)


def _printable_field(field: pa.Field) -> pa.Field:
    """Return a field as text if it is a timestamp in nanoseconds, which Python's datetime can't hold."""
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) and field.type.unit == "ns" else field


def _print_json_rows(rows: pa.RecordBatchReader, end: str) -> None:
    separator = ""
    print("[", end="")
    for batch in filter(len, rows):
        print(separator + json.dumps(plain(pa.Table.from_batches([batch])))[1:-1], end="")
        separator = ", "
    print("]", end=end)


def _print_first_rows(rows: pa.RecordBatchReader) -> None:
    first = []
    count = 0
    for batch in rows:
        if count < MAX_ROWS:
            first.append(batch.slice(0, MAX_ROWS - count))
        count += len(batch)
        if count > _MAX_COUNTED:
            break
    print_table(pa.Table.from_batches(first, rows.schema))
    if count > MAX_ROWS:
        total = f"more than {_MAX_COUNTED:,}" if count > _MAX_COUNTED else f"{count:,}"
        print(f"({MAX_ROWS} of {total} rows; --format csv or --json has them all)")
