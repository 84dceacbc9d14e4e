"""Lists of image paths with labels and any other columns: CSV, TSV, JSON Lines or Parquet."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from nslabels.errors import listing, require
from nslabels.io import cells, paths
from nslabels.io.table_reader import LINE, Sheet
from nslabels.limits import check_classes
from nslabels.sources import layout, metadata
from nslabels.sources.entries import LABEL_NAMES, Entry, ReadOptions, Source


def read_list(path: Path, reading: ReadOptions) -> Source:
    """The whole list is checked before anything is added."""
    reading.allow_only("a list of files", "split", "image_column", "label_column", "classes", "root", "skip_missing")
    sheet = Sheet(path, [reading.image_column] if reading.image_column else paths.COLUMN_NAMES)
    label = sheet.choose(reading.label_column, LABEL_NAMES, "--label-column")
    require(
        label or not reading.needs_labels,
        f"Found no labels in {path}. Name their column with --label-column: {listing(sheet.columns)}.",
    )
    rows = _one_split(sheet, sheet.read(), reading)
    lines = rows[LINE].to_pylist()
    labels: list[str | None] = _labels(sheet, rows[label], lines, reading) if label else [None] * len(rows)

    written = sheet.required_text(rows, sheet.key)
    files = paths.absolute(written, paths.base_on_disk(written, path, reading.root)).to_pylist()
    found = paths.all_on_disk(files)
    missing = {row for row, file in enumerate(found) if file is None}
    files = [spelt or file for spelt, file in zip(found, files, strict=True)]
    advice = "Paths are read from the list's own folder; name another with --root"
    if missing and (len(missing) == len(files) or not reading.skip_missing):
        problems = [(lines[row], f"no file {written[row]}") for row in sorted(missing)]
        raise sheet.error(problems, advice + (", or pass --skip-missing." if len(missing) < len(files) else "."))

    notes: list[str] = []
    extra = _metadata(sheet, rows.drop_columns(list({LINE, sheet.key, label} - {None})), notes)
    details = extra.to_pylist() if extra.num_columns else [{}] * len(rows)
    first = _first_mentions(sheet, files, labels, details, lines)
    if len(first) < len(files):
        notes.append(f"{len(files) - len(first):,} rows of {path.name} repeat earlier ones, and count once.")
    folder = paths.common_folder(pa.array(files))

    def entries() -> Iterator[Entry]:
        for row in first:
            problem = f"there is no such file ({sheet.place(lines[row])})" if row in missing else None
            yield Entry(files[row][len(folder) :], labels[row], None, details[row], problem)

    return Source(
        location=paths.unslashed(folder),
        loose=True,
        entries=entries(),
        total=len(first),
        states_labels=label is not None,
        metadata=extra.schema,
        notes=notes,
    )


def _one_split(sheet: Sheet, rows: pa.Table, reading: ReadOptions) -> pa.Table:
    names = cells.text(rows["split"]) if "split" in sheet.columns else pa.array([], pa.string())
    layout.choose_split(sheet.path, names.unique().drop_null().to_pylist(), reading.split, reading.needs_labels)
    return rows if reading.split is None else rows.filter(pc.equal(names, reading.split))


def _labels(sheet: Sheet, column: pa.ChunkedArray, lines: list[int], reading: ReadOptions) -> list[str | None]:
    values = cells.text(column).to_pylist()
    distinct, classes = set(values) - {None}, dict[str | None, str | None]({None: None})
    check_classes(len(distinct), str(sheet.path))
    # Class numbers come out of pandas as 1.0 when some are missing. Among them -1 means none, except beside +1 alone.
    numbered = all(re.fullmatch(r"(-1|\d+)(\.0)?", value) for value in distinct)
    signs = {value.removesuffix(".0") for value in distinct} == {"-1", "1"} and not reading.classes
    for value in distinct:
        try:
            if re.fullmatch(r"\[.*[\"',].*\]|\[\d*\]", value):
                raise ValueError(f"label {value} is a list, and an image has one class")
            name = value.removesuffix(".0") if numbered else value
            classes[value] = None if name == "-1" and not signs else reading.class_of(name)
        except ValueError as error:
            raise sheet.error([(lines[values.index(value)], str(error))], "Mend the row.") from None
    require(
        not reading.needs_labels or any(classes.values()),
        f"No row of {sheet.path} has a label. Leave out --as to add its images to the pool.",
    )
    return [classes[value] for value in values]


def _metadata(sheet: Sheet, rows: pa.Table, notes: list[str]) -> pa.Table:
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if not sheet.typed:
            column = cells.typed(column, f"Column {name} of {sheet.path.name}", notes)
        if column.null_count < len(column) and (kind := metadata.stored_type(column.type)):
            columns[name] = column.cast(kind, safe=False)
    return pa.table(columns)


def _first_mentions(
    sheet: Sheet, files: list[str], labels: list[str | None], details: list[dict[str, Any]], lines: list[int]
) -> list[int]:
    first: dict[str, int] = {}
    problems = []
    for row, file in enumerate(files):
        earlier = first.setdefault(file, row)
        if labels[row] != labels[earlier]:
            other = f"{labels[earlier]} on {sheet.unit} {lines[earlier]}"
            problems.append((lines[row], f"{os.path.basename(file)} is labelled {labels[row]} here and {other}"))
    if problems:
        raise sheet.error(problems, "An image has one class: remove a row.")
    return list(first.values())
