"""A DuckDB connection that can see Lance tables handed to it, and nothing else."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NewType

import duckdb

from nslabels.signals import interruptible

Connection = duckdb.DuckDBPyConnection
# The name of a table or view on a connection. Whoever defines one returns it, and whoever reads one is given it.
Relation = NewType("Relation", str)
_SPILL_RATIO = 4


@contextmanager
def connect(max_memory: int | None = None) -> Iterator[Connection]:
    """Open a connection. With `max_memory`, in bytes, what it may spill to disk is capped too."""
    with (
        tempfile.TemporaryDirectory(prefix="nslabels-") as spill,
        duckdb.connect(
            config={
                "temp_directory": spill,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                # The planner takes a Lance table for one row. We write the big side on the left instead.
                "disabled_optimizers": "join_order,build_side_probe_side",
            }
        ) as db,
    ):
        if max_memory:
            available = db.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()[0][0]
            db.execute(f"SET memory_limit = '{min(max_memory, available)}B'")
            db.execute(f"SET max_temp_directory_size = '{_SPILL_RATIO * max_memory}B'")
        # With the machine's own time zone, a predicate on a timestamp would select other rows elsewhere.
        db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        db.execute("SET enable_external_access = false; SET lock_configuration = true")
        with interruptible(db.interrupt):
            yield db


def register(db: Connection, name: str, rows: object) -> Relation:
    """Make an Arrow or Lance table readable in SQL, without copying it."""
    db.register(name, rows)
    return Relation(name)


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def array(values: Iterable[object]) -> str:
    """Return the SQL for a list of numbers."""
    return "[" + ", ".join(map(str, values)) + "]"


def define(db: Connection, variable: str, texts: list[str]) -> str:
    """Keep users' text in a variable, out of the SQL, and return the expression for that list. It counts from 1."""
    db.execute(f"SET VARIABLE {variable} = ?::VARCHAR[]", [texts])
    return f"getvariable('{variable}')"
