"""What `infer` wrote."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import QUERY, Commands
from nslabels.cli.render.images import add

if TYPE_CHECKING:
    from nslabels.vision.infer import Inferred


def infer(result: Inferred) -> Commands:
    if result.added:
        add(result.added)
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, top "
        f"{result.top_k} classes each ({(result.images - result.resumed) / result.seconds:,.0f} images/s on "
        f"{result.device} in {result.precision})."
    )
    return [QUERY]
