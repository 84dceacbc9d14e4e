"""What `import` and `export` wrote."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import QUERY, Commands, short_path

if TYPE_CHECKING:
    from nslabels.exchange.export import Exported
    from nslabels.exchange.import_ import Imported


def import_(result: Imported) -> Commands:
    added = f" {result.added:,} of them are new to the pool." if result.added else ""
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, "
        f"over {result.classes:,} classes.{added}"
    )
    return [QUERY]


def export(result: Exported) -> Commands:
    print(f"Wrote {result.rows:,} rows to {short_path(result.path)}.")
    return []
