"""`sql`: one read-only statement over the store."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from nslabels.errors import require
from nslabels.options.base import Location
from nslabels.options.selection import SqlOptions
from nslabels.relations.definitions import define_relations
from nslabels.relations.sandbox import limits_for, sandbox
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.images import Images

# DuckDB runs a PIVOT as several statements.
_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI)
_BATCH_ROWS = 1 << 15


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
def stream(options: SqlOptions) -> Iterator[pa.RecordBatchReader]:
    """Yield a statement's rows, which are computed as they are read."""
    with statement(Store.open(options.store), options.query, options.manifest) as relation:
        yield relation.to_arrow_reader(_BATCH_ROWS)


@contextmanager
def statement(store: Store, query: str, manifest: Location | None) -> Iterator[duckdb.DuckDBPyRelation]:
    """Check a user's statement, and yield its result unread. `manifest` is what the relation of that name shows."""
    images = Images(store)
    with sandbox(images, "The statement") as db:
        views = Views(db, images, query)
        statements = db.extract_statements(query)
        require(len(statements) == 1, f"Give exactly one SQL statement, not {len(statements)}.")
        require(statements[0].type in _READS, "The store's SQL only reads: give a SELECT statement.")
        define_relations(views, query, manifest)
        yield db.sql(query)
