"""Labels that were written, selected or exchanged."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import pyarrow as pa

from nslabels.cli.output import (
    MAX_CLASSES,
    Commands,
    percentages,
    print_json,
    print_table,
    short_path,
    with_interval,
)
from nslabels.errors import require
from nslabels.io.cells import FORMULAS
from nslabels.io.table_writer import distinct, write_csv, write_parquet
from nslabels.options.selection import SqlOptions

if TYPE_CHECKING:
    from nslabels.selection.query import Selection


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
        f"Left out beforehand: {result.leaks:,} copies of labelled, val or test images, "
        f"and {result.copies:,} copies within the pool."
    )
    size = f"{result.images:,} images, {result.samples:,} samples with repeats"
    if result.path is None:
        print(f"Dry run, so nothing was written. The manifest would have {size}.")
        return []
    print(f"Wrote manifest {result.manifest} to {short_path(result.path)}: {size}.")
    return [["train", short_path(result.path)]]


def print_sql(options: SqlOptions, *, as_json: bool) -> None:
    from nslabels.relations.sql import sql

    _write(sql(options), "object" if as_json else options.format)


def _write(table: pa.Table, format: str) -> None:
    """`format` is one of the `sql` command's, or `object` for `--json`."""
    for place, field in enumerate(table.schema) if format != "parquet" else ():
        if pa.types.is_timestamp(field.type) and field.type.unit == "ns":  # which Python's datetime can't hold
            table = table.set_column(place, field.name, table[place].cast(pa.string()))
    if format == "table":
        print_table(table)
    elif format == "csv":
        write_csv(table.to_reader(10_000), sys.stdout, FORMULAS)
    elif format == "parquet":
        require(not sys.stdout.isatty(), "Parquet is binary. Send it to a file: add `> result.parquet`.")
        write_parquet(table.to_reader(), sys.stdout.buffer)
    else:
        print_json(table if format == "json" else {"columns": distinct(table.column_names), "rows": table})
