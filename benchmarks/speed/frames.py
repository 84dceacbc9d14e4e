"""The peers for selection. Each reads Parquet, balances as `query` does, and writes Parquet.

Their input has its classes as categories and its copies removed already. Each returns its seconds, less imports.
"""

import time
from importlib import import_module


def with_pandas(size: int) -> float:
    pandas, started = import_module("pandas"), time.perf_counter()
    rows = pandas.read_parquet("labels.parquet", filters=[("conf", ">", 0.3)])
    by_class = rows.groupby("label", observed=True)["conf"]
    count = by_class.transform("size")
    rows["repeats"] = size // count + (by_class.rank(method="first", ascending=False) <= size % count)
    rows[rows["repeats"] > 0].to_parquet("pandas.parquet", index=False)
    return time.perf_counter() - started


def with_polars(size: int) -> float:
    polars, started = import_module("polars"), time.perf_counter()
    count, rank = polars.len().over("label"), polars.col("conf").rank("ordinal", descending=True).over("label")
    rows = polars.scan_parquet("labels.parquet").filter(polars.col("conf") > 0.3)
    rows.with_columns(repeats=size // count + (rank <= size % count)).filter(polars.col("repeats") > 0).sink_parquet(
        "polars.parquet"
    )
    return time.perf_counter() - started
