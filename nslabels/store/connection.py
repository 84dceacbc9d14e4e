"""A DuckDB connection that can see Lance tables handed to it, and nothing else."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NewType

import duckdb

from nslabels.signals import interruptible
from nslabels.threads import cores

Connection = duckdb.DuckDBPyConnection
# The name of a table or view on a connection. Whoever defines one returns it, and whoever reads one is given it.
Relation = NewType("Relation", str)


def working_memory() -> int:
    """Return the bytes to give work that must stay bounded however many rows it has. The rest spills to disk."""
    return (512 << 20) + (64 << 20) * cores()


@contextmanager
def connect(**limits: int) -> Iterator[Connection]:
    """Open a connection. `limits` are DuckDB's settings that count bytes, such as `memory_limit`."""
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
        if "memory_limit" in limits:
            available = db.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()[0][0]
            limits["memory_limit"] = min(limits["memory_limit"], available)
        for name, size in limits.items():
            db.execute(f"SET {name} = '{size}B'")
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
