"""How results display in a notebook."""

from html import escape
from typing import Any

import pyarrow as pa

_MAX_ROWS = 30


class NotebookDisplay:
    """For a dataclass: its figures, then its tables."""

    def _repr_html_(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value is not None and name != "sql"}
        found = {name: value for name, value in fields.items() if isinstance(value, pa.Table)}
        figures = "".join(_row("td", [name, value]) for name, value in fields.items() if name not in found)
        return f"<table>{figures}</table>" + "".join(f"<h4>{name}</h4>{_table(rows)}" for name, rows in found.items())


def framed(page: str) -> str:
    """A whole HTML page, kept apart from the notebook's own styles."""
    return f'<iframe srcdoc="{escape(page)}" style="width:100%;height:720px;border:0"></iframe>'


def _table(rows: pa.Table) -> str:
    body = "".join(_row("td", list(row.values())) for row in rows.slice(0, _MAX_ROWS).to_pylist())
    more = f"<p>{_MAX_ROWS} of {len(rows):,} rows</p>" if len(rows) > _MAX_ROWS else ""
    return f"<table>{_row('th', rows.column_names)}{body}</table>{more}"


def _row(tag: str, values: list[Any]) -> str:
    texts = ("" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"
