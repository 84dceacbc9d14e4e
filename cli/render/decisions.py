"""What `correct` and `retire` recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import QUERY, Commands

if TYPE_CHECKING:
    from nslabels.exchange.correct import Corrected
    from nslabels.sources.retire import Retired


def correct(result: Corrected) -> Commands:
    print(
        f"Recorded {result.labeled:,} labels and {result.rejected:,} rejections, and took back {result.withdrawn:,} "
        f"earlier corrections. {result.unchanged:,} rows changed nothing."
    )
    return [["sql", "FROM corrections"], QUERY]


def retire(result: Retired) -> Commands:
    print(f"{'Would retire' if result.dry_run else 'Retired'} {result.retired:,} pool images.")
    return [] if result.dry_run else [QUERY]
