"""What the columns of a list of images mean: its paths, labels, splits and metadata."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nslabels.errors import NslabelsError, listing
from nslabels.io import cells, paths
from nslabels.io.class_files import ClassTable, read_class_table
from nslabels.io.labels import LABEL_COLUMNS, read_labels
from nslabels.io.table_reader import LINE, TableReader
from nslabels.io.text import InputFile
from nslabels.options.images import Split
from nslabels.sources import locate, metadata, splits
from nslabels.sources.entries import ReadOptions

_ID_COLUMNS = ("image_id", "imageid", "img_id", "image_name", "id_code", "isic_id", "id", "name")
# These are labels only where labels are needed, and the list has no column of a usual name.
_LESS_USUAL_LABELS = (
    *("target", "choice", "label_name", "classname", "category_name", "class_id", "classid", "label_id"),
    *("category_id", "class_index", "breed", "species", "diagnosis", "dx", "tags", "y"),
)
_NAME_COLUMNS = ("label_name", "class_name", "classname", "category_name", "class", "category")
_LABEL_STUDIO_COLUMNS = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "id", "agreement"}
_CLASS_FILE = re.compile(
    r"(class(es)?|labels?|categor(y|ies)|signs?|.*synset)[ _-]?(names?|map(ping)?|list|index|words|dict)?"
    r"|.*(_map|_to_name|2label|_to_idx)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ImageList:
    """The rows of a list. Each of its lists has an item for each row."""

    reader: TableReader
    lines: list[int]
    written: list[str]  # the paths
    label_column: str | None  # None if the list has no labels
    labels: list[str | None]
    splits: list[str | None]
    metadata: pa.Table

    def roles(self, own_path: str) -> list[Split | None]:
        """Return what each row is for, going by its split or else by the list's own name and folder."""
        own = splits.role_of(self.reader.path.stem) or locate.role_of_path(own_path)
        return [splits.role_of(name) if name else own for name in self.splits]

    def details(self) -> list[dict[str, Any]]:
        return list(self.metadata.to_pylist()) if self.metadata.num_columns else [{}] * len(self.lines)

    def error(self, rows: Iterable[int], problem: Callable[[int], str], hint: str) -> NslabelsError:
        some = sorted(rows)
        return self.reader.error([(self.lines[row], problem(row)) for row in some[:3]], hint, len(some))

    def ambiguous(self, error: locate.AmbiguousPath, hint: str) -> NslabelsError:
        return self.error([error.row], lambda row: f"{self.written[row]} could be {error}", hint)

    def no_labels(self) -> NslabelsError:
        return NslabelsError(
            f"Found no labels in {self.reader.path}. Name their column with --label-column: "
            f"{listing(self.reader.columns)}."
        )

    def first_rows(self, files: list[str | None]) -> dict[str, int]:
        """Return the row that counts for each file: the first that has a label. Rows must not disagree."""
        first: dict[str, int] = {}
        earlier: dict[int, int] = {}
        for row, file in enumerate(files):
            if file is None:
                continue
            other = first.setdefault(file, row)
            if self.labels[other] is None and self.labels[row] is not None:
                first[file] = row
            elif self.labels[row] not in (None, self.labels[other]):
                earlier[row] = other

        def problem(row: int) -> str:
            there = f"{self.labels[earlier[row]]} on {self.reader.unit} {self.lines[earlier[row]]}"
            return f"{os.path.basename(str(files[row]))} is labelled {self.labels[row]} here and {there}"

        if earlier:
            raise self.error(
                earlier, problem, "An image has one class, so multi-label data can't be used: remove a row."
            )
        return first


def open_list(source: Any, reading: ReadOptions) -> TableReader:
    if reading.image_column:
        return TableReader(source, [reading.image_column], exact=True)
    return TableReader(source, paths.COLUMN_NAMES, id_keys=_ID_COLUMNS)


def is_class_file(name: str) -> bool:
    return bool(_CLASS_FILE.fullmatch(os.path.splitext(os.path.basename(name))[0]))


def read_list(
    reader: TableReader, reading: ReadOptions, class_files: Iterable[InputFile], notes: list[str], *, labelled: bool
) -> ImageList:
    """Read and check a whole list. If it should be `labelled`, its labels are looked for harder.

    `class_files` lie beside the list, and one may name labels that are numbers.
    """
    rows = reader.read()
    split_column = next((name for name in splits.COLUMNS if _is_split_column(rows, name)), None)
    others = [name for name in reader.columns if name not in (reader.key, split_column)]
    labels: list[str | None] = [None] * len(rows)
    wanted = reading.reads_label_columns
    column = _label_column(reader, rows, others, reading, labelled) if wanted else None
    used = [column] if column else []
    if column:
        labels = read_labels(reader, rows, column, classes=reading.classes, known=reading.known_classes)
        if not reading.classes and not reading.label_column:
            labels = _named_numbers(reader, rows, column, labels, reading, class_files, notes)
    elif wanted and labelled and (flags := _one_hot_columns(rows, others)):
        used = flags
        column = listing(flags)
        labels = _one_hot_labels(reader, rows, flags, reading)
    return ImageList(
        reader=reader,
        lines=rows[LINE].to_pylist(),
        written=reader.required_text(rows, reader.key).to_pylist(),
        label_column=column,
        labels=labels,
        splits=_split_names(rows[split_column]) if split_column else [None] * len(rows),
        metadata=_metadata(reader, rows.drop_columns(list({LINE, reader.key, *used})), notes),
    )


def _is_split_column(rows: pa.Table, name: str) -> bool:
    if name not in rows.column_names or pa.types.is_nested(rows[name].type):
        return False
    return splits.is_split_column(name, cells.text(rows[name]).unique().drop_null().to_pylist())


def _split_names(column: pa.ChunkedArray) -> list[str | None]:
    texts = cells.text(column)
    names = {name: cells.clean_name(name) or None for name in texts.unique().drop_null().to_pylist()}
    return list(map(names.get, texts.to_pylist()))


def _label_column(
    reader: TableReader, rows: pa.Table, others: list[str], reading: ReadOptions, labelled: bool
) -> str | None:
    if not reading.label_column and {"annotation_id", "choice"} <= set(others):
        return "choice"  # Label Studio's `label`, if any, was imported with the task
    column = reader.choose(reading.label_column, LABEL_COLUMNS, "--label-column")
    if column and not reading.label_column:
        second = next((name for name in others if re.fullmatch(rf"{column}_?2", name)), None)
        if second:
            filled = cells.text(rows[second]).is_valid().to_numpy()
            hint = f"Multi-label data can't be used. To take one column alone, give --label-column {column}."
            reader.refuse(rows, filled, f"{second} gives a second class", hint)
    if column or not labelled:
        return column
    flags = [name for name in others if _is_flag(rows[name])]
    found = [name for name in _LESS_USUAL_LABELS if name in others and not (name in flags and len(flags) > 1)]
    if len(found) == 1:
        return found[0]
    if locate.is_label_studio(str(rows[reader.key][0])) or "annotation_id" in others:
        others = [name for name in others if name not in _LABEL_STUDIO_COLUMNS]
    elif reader.key not in (*_ID_COLUMNS, "0") and others != flags:  # "0" is the first of pandas' unnamed columns
        return None
    return others[0] if len(others) == 1 else None


def _flags(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Return a column of 0 and 1, or of true and false, as numbers. An empty cell is 0, and any other text is NaN."""
    texts = pc.utf8_lower(cells.text(column)).fill_null("0")
    return cells.fractions(pc.replace_substring(pc.replace_substring(texts, "true", "1"), "false", "0"))


def _is_flag(column: pa.ChunkedArray) -> bool:
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type) or column.null_count == len(column):
        return False
    return bool(np.isin(_flags(pa.chunked_array([column.unique()])), (0, 1)).all())


def _one_hot_columns(rows: pa.Table, columns: list[str]) -> list[str]:
    """Return the 0/1 columns, if they are one for each class. Flags such as `is_blurred` leave most rows unmarked."""
    flags = [name for name in columns if _is_flag(rows[name])]
    if len(flags) < 2:
        return []
    marked = np.any([_flags(rows[name]) == 1 for name in flags], axis=0)
    return flags if len(flags) == len(columns) or marked.mean() > 0.5 else []


def _one_hot_labels(reader: TableReader, rows: pa.Table, columns: list[str], reading: ReadOptions) -> list[str | None]:
    """Return the title of the one column that is 1 in each row."""
    on = np.stack([_flags(rows[name]) == 1 for name in columns], 1)
    titles = [cells.class_name(reader.titles[name]) for name in columns]
    if not reader.has_header:
        titles = list(map(str, range(len(columns))))
    # pandas' `get_dummies` puts the column's name first, and Roboflow has a column for images with no label.
    prefix = re.match(r"(label|class|category)_", titles[0])
    if prefix and all(title.startswith(prefix[0]) for title in titles):
        titles = [title.removeprefix(prefix[0]) for title in titles]
    names = [None if title == "Unlabeled" else title for title in titles]
    counts = on.sum(1)
    hint = "Multi-label data can't be used. To learn one of the 0/1 columns alone, name it with --label-column."
    reader.refuse(rows, counts > 1, "{} classes are marked with 1", hint, counts)
    marked = [names[index] if count else None for index, count in zip(on.argmax(1).tolist(), counts, strict=True)]
    table = pa.table({"label": pa.array(marked, pa.string()), LINE: rows[LINE]})
    known = reading.known_classes if reading.classes else {*filter(None, names), *reading.known_classes}
    return read_labels(reader, table, "label", classes=reading.classes, known=known)


def _named_numbers(
    reader: TableReader,
    rows: pa.Table,
    column: str,
    labels: list[str | None],
    reading: ReadOptions,
    class_files: Iterable[InputFile],
    notes: list[str],
) -> list[str | None]:
    """Return names for labels that are numbers, if another column or a file beside the list gives them all."""
    numbers = set(filter(None, labels))
    if not numbers or not all(map(str.isdecimal, numbers)) or not numbers.isdisjoint(reading.known_classes):
        return labels
    for other in _NAME_COLUMNS:
        if other in reader.columns and other != column and not pa.types.is_nested(rows[other].type):
            pairs = {pair for pair in zip(labels, cells.text(rows[other]).to_pylist(), strict=True) if any(pair)}
            if len(pairs) == len(numbers) == len({name for _, name in pairs} - {None}):
                notes.append(f"The numbers in column {column} are named by column {other}.")
                return read_labels(reader, rows, other, known=reading.known_classes)
    table = fitting_class_table(numbers, class_files, reading, notes)
    return read_labels(reader, rows, column, classes=table, known=reading.known_classes) if table else labels


def fitting_class_table(
    numbers: set[str], files: Iterable[InputFile], reading: ReadOptions, notes: list[str]
) -> ClassTable | None:
    """Return the one class table among `files` that is sure to name these numbers."""
    fitting = {}
    for file in files:
        try:
            table = read_class_table(file)
        except NslabelsError:
            continue
        names = set(table.names.values())
        if any(map(paths.is_image_path, [*names, *table.names])) or all(map(str.isdecimal, names)):
            continue  # a list of images
        # Without ids, only a class numbered 0 or the store's own classes show that the numbers are positions.
        if numbers <= table.names.keys() and (table.has_ids or "0" in numbers or names == reading.known_classes):
            fitting[tuple(table.names[number] for number in sorted(numbers))] = table
        else:
            notes.append(f"The labels are numbers. If {file.path.name} names them, give it with --classes.")
    if len(fitting) > 1:
        origins = listing(table.origin for table in fitting.values())
        raise NslabelsError(f"The labels are numbers, which {origins} name differently. Choose one with --classes.")
    for table in fitting.values():
        notes.append(f"The labels are numbers, named by {table.origin}.")
    return next(iter(fitting.values()), None)


def _metadata(reader: TableReader, rows: pa.Table, notes: list[str]) -> pa.Table:
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if not reader.typed:
            column = cells.typed(column, name, reader.path.name, notes)
        if column.null_count < len(column) and (kind := metadata.stored_type(column.type)):
            columns[name] = column.cast(kind, safe=False)
    return pa.table(columns)
