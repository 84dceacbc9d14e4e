"""A DuckDB connection that can see Lance tables handed to it, and nothing else."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import duckdb

Connection = duckdb.DuckDBPyConnection


@contextmanager
def connect() -> Iterator[Connection]:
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
        db.execute("SET enable_progress_bar = false; SET enable_external_access = false; SET lock_configuration = true")
        yield db


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def array(values: Iterable[object]) -> str:
    """A list of numbers, as SQL."""
    return "[" + ", ".join(map(str, values)) + "]"


def define(db: Connection, variable: str, texts: list[str]) -> str:
    """Hold users' text in a variable, out of the SQL. Returns the expression for it: a list that counts from 1."""
    db.execute(f"SET VARIABLE {variable} = ?::VARCHAR[]", [texts])
    return f"getvariable('{variable}')"
