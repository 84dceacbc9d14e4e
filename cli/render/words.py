"""Phrases and columns that several results share."""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from nslabels.stats import Comparison


Commands = list[list[str]]
MAX_CLASSES = 30
QUERY = ["query", "conf > 0.3", "--balance", "auto"]


def typed(words: list[str]) -> str:
    plain = [not set(word) & set('"$`\\!') for word in words]
    return " ".join(f'"{w}"' if safe and " " in w else shlex.quote(w) for w, safe in zip(words, plain, strict=True))


def near(path: str) -> str:
    relative = os.path.relpath(path)
    return path if "://" in path or relative.startswith("..") else relative


def percentages(table: pa.Table, *names: str) -> pa.Table:
    for name in names:
        texts = [None if value is None else f"{value:6.1%}" for value in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(texts, pa.string()))
    return table


def with_interval(table: pa.Table) -> pa.Table:
    if "precision" not in table.column_names:
        return table
    rows = table.select(["low", "high"]).to_pylist()
    intervals = [None if row["low"] is None else f"{row['low']:.0%} to {row['high']:.0%}" for row in rows]
    table = percentages(table, "precision").drop_columns(["low", "high"])
    return table.append_column("95% interval", pa.array(intervals, pa.string()))


def points(comparison: Comparison) -> str:
    low, high = (100 * end for end in comparison.interval)
    return (
        f"{comparison.model} against {comparison.baseline}: {100 * comparison.difference:+.1f} points "
        f"(95% interval {low:+.1f} to {high:+.1f}; fixed {comparison.fixed:,}, broke {comparison.broke:,}): "
        f"{comparison.verdict}."
    )
