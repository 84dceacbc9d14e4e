"""Replacing some rows of a Lance table, at a cost that follows their number rather than the table's size."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, LanceFragment

from nslabels.store import tables

_REWRITTEN_UP_TO = 256  # rows: a fragment this small is always written again whole
_REWRITTEN_FROM = 1 / 8  # and so is any other, if this share of its rows change
_OFFSET = 2**32 - 1  # the part of a row's address that counts within its fragment


def commit(uri: str, base: tables.Table | None, rows: pa.Table, positions: tables.Ids) -> tables.Table:
    """Commit `rows`, each in place of the row at its position, or at the end if that is -1.

    Their schema becomes the table's, so it may add columns and widen their types. A few rows of a large fragment are
    marked as deleted there and move to the end.
    """
    fragments: list[FragmentMetadata] = []
    at_end = positions < 0
    retyped = base is not None and base.schema.types != rows.schema.types[: len(base.schema)]
    start = 0
    for fragment in [] if base is None else base.get_fragments():
        assert base is not None
        size = fragment.count_rows()
        here = (positions >= start) & (positions < start + size)
        if retyped or (here.any() and (size <= _REWRITTEN_UP_TO or here.sum() >= size * _REWRITTEN_FROM)):
            tables.require_intact(uri, base, [fragment.metadata])
            fragments += _rewritten(uri, fragment, rows.filter(here), positions[here] - start)
        elif here.any():
            addresses = fragment.to_table(columns=[], with_row_address=True)["_rowaddr"].to_numpy()
            remaining = fragment.delete_rows(addresses[positions[here] - start] & _OFFSET)
            assert remaining is not None
            fragments.append(remaining)
            at_end |= here
        else:
            fragments.append(fragment.metadata)
        start += size
    if at_end.any():
        fragments += tables.write(uri, rows if at_end.all() else rows.filter(at_end))
    return tables.commit(uri, fragments, rows.schema, base)


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `rows` in `schema`, with nulls for the columns that they lack."""
    columns = [rows[f.name] if f.name in rows.column_names else pa.nulls(len(rows)) for f in schema]
    return pa.table([column.cast(f.type, safe=False) for column, f in zip(columns, schema, strict=True)], schema=schema)


def _rewritten(uri: str, fragment: LanceFragment, rows: pa.Table, places: tables.Ids) -> list[FragmentMetadata]:
    """Write a fragment again with `rows` at `places`. Deleted rows keep their slots, as `tables.commit` needs."""
    old = fragment.to_table(with_row_address=True)
    offsets = (old["_rowaddr"].to_numpy() & _OFFSET).astype(np.int64)
    sources = np.zeros(fragment.physical_rows, np.int64)
    sources[offsets] = np.arange(len(old))
    sources[offsets[places]] = len(old) + np.arange(len(rows))
    whole = pa.concat_tables([conform(old, rows.schema), rows]).take(sources)
    (written,) = tables.write(uri, whole, max(len(whole), tables.FRAGMENT_ROWS))
    return [replace(fragment.metadata, files=written.files)]
