"""What `embed` and `infer` wrote."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import QUERY, Commands
from nslabels.cli.render.images import add
from nslabels.errors import counted
from nslabels.options.inference import DEFAULT_BACKBONE

if TYPE_CHECKING:
    from nslabels.vision.embed import Embedded
    from nslabels.vision.infer import Inferred


def _how(result: Embedded | Inferred) -> str:
    return f"on {result.device} in {result.precision}{', with OpenVINO' if result.runtime == 'openvino' else ''}"


def embed(result: Embedded) -> Commands:
    features = f"features from {result.model} at {result.img_size} px"
    if result.embedded:
        print(
            f"Embedded {counted(result.embedded, 'image')} ({result.embedded / result.seconds:,.0f} "
            f"images/s {_how(result)}). "
            f"{counted(result.images, 'image', 'have')} {features}."
        )
    else:
        print(f"Nothing to embed: {counted(result.images, 'image', 'have')} {features}.")
    model = [] if result.model == DEFAULT_BACKBONE else ["--model", result.model]
    return [["train", "--frozen", *model]]


def infer(result: Inferred) -> Commands:
    if result.added:
        add(result.added)
    print(
        f"Wrote iteration {result.iteration}: {counted(result.images, 'image')} labelled by {result.teacher}, top "
        f"{result.top_k} classes each ({(result.images - result.resumed) / result.seconds:,.0f} images/s "
        f"{_how(result)})."
    )
    return [QUERY]
