"""The store as SQL relations, in DuckDB."""
