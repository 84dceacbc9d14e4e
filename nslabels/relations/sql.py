"""`sql`: one read-only statement over the store."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from nslabels.errors import require
from nslabels.options.base import Location
from nslabels.options.selection import SqlOptions
from nslabels.relations.definitions import define_manifest, define_relations
from nslabels.relations.sandbox import limits_for, sandbox
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.connection import connect
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest

# DuckDB runs a PIVOT as several statements.
_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI)
_BATCH_ROWS = 1 << 15
# These keep every value in memory, where joins, sorts and other aggregates can spill.
_HOLDS_VALUES = re.compile(
    r"\b(median|mad|mode|entropy|histogram|quantile\w*|percentile\w*|list|array_agg|string_agg)\s*\(|\bover\b", re.I
)


def sql(options: SqlOptions) -> pa.Table:
    """Run one read-only statement and return its rows."""
    limits = limits_for(Images(Store.open(options.store)))
    batches = []
    size = 0
    with stream(options) as rows:
        for batch in rows:
            batches.append(batch)
            size += batch.nbytes
            require(size <= limits.memory, f"The result {limits.too_large} `nslabels.export` streams to a file.")
        return pa.Table.from_batches(batches, rows.schema)


@contextmanager
def stream(options: SqlOptions, batch_rows: int = _BATCH_ROWS) -> Iterator[pa.RecordBatchReader]:
    """Yield a statement's rows, which are computed as they are read."""
    with statement(Store.open(options.store), options.query, options.manifest) as relation:
        yield relation.to_arrow_reader(batch_rows)


@contextmanager
def statement(store: Store, query: str, manifest: Location | None) -> Iterator[duckdb.DuckDBPyRelation]:
    """Check a user's statement, and yield its result unread. `manifest` is what the relation of that name shows."""
    images = Images(store)
    with sandbox(images, "The statement", streaming=not _HOLDS_VALUES.search(query)) as db:
        views = Views(db, images, query)
        statements = db.extract_statements(query)
        require(len(statements) == 1, f"Give exactly one SQL statement, not {len(statements)}.")
        require(statements[0].type in _READS, "The store's SQL only reads: give a SELECT statement.")
        define_relations(views, query, manifest)
        yield db.sql(query)


@contextmanager
def whole(store: Store, source: Iteration | Manifest) -> Iterator[pa.RecordBatchReader]:
    """Yield an iteration's rows of `labels`, or a manifest's of `manifest`, in id order and with no spilling."""
    with connect() as db:
        views = Views(db, Images(store), "SELECT *")
        if isinstance(source, Iteration):
            query = views.labels([source])
        else:
            query = views.with_path(f"FROM {define_manifest(views, source)}")
        schema = db.sql(f"FROM ({query}) LIMIT 0").to_arrow_table().schema
        yield pa.RecordBatchReader.from_batches(schema, views.in_id_order(query))
