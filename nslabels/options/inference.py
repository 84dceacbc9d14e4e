"""The options of the commands that run a model over the pool."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from nslabels.options.base import Location, Option, require_unset
from nslabels.options.shared import HARDWARE, TOP_K, BatchSize, JobOptions, KeepCrops, TopK

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_TEXT_MODEL = "hf-hub:timm/ViT-B-16-SigLIP"


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(JobOptions):
    """Cache a backbone's features for every image that lacks them. Other commands do this as they need to."""

    examples = ("nslabels embed", "nslabels embed --model resnet50.a1_in1k --img-size 160")

    model: Annotated[
        str | None,
        Option(
            "The backbone: a timm name with a weights tag, hf-hub:owner/repo, a folder or a stored model. Default: "
            f"{DEFAULT_BACKBONE}."
        ),
    ] = None
    img_size: Annotated[
        int | None,
        Option(
            "The side in pixels that images are resized to. Default: that of the backbone's stored features, else by "
            "the images and the device.",
            min=8,
            max=2048,
        ),
    ] = None
    batch_size: BatchSize = None
    int8: Annotated[
        bool | None,
        Option(
            "Whether to run a transformer's linear layers in int8 on a CPU. Default: for a long job with --precision "
            "auto, if the CPU has VNNI and no bf16.",
            HARDWARE,
        ),
    ] = None


@dataclass(frozen=True)
class InferOptions(JobOptions):
    """Label the pool and the val split as the next iteration. An unfinished job of the same teacher is resumed."""

    examples = (
        "nslabels infer photos/ --teacher resnet50.a1_in1k",
        "nslabels infer photos/ --classes glass,paper,metal",
    )

    source: Annotated[Location | Any | None, Option("Images to add to the pool first.")] = None
    _: KW_ONLY
    teacher: Annotated[
        str | None,
        Option(
            "A stored model, a timm name with a weights tag, hf-hub:owner/repo, or a folder. Default: the newest "
            f"promoted model, or with --classes {DEFAULT_TEXT_MODEL}."
        ),
    ] = None
    classes: Annotated[
        Location | Any | None,
        Option(
            "Label by class names, with no labelled image: a,b,c or a file with `name` or `name: description` on each "
            "line. The teacher must then be an open_clip model.",
            metavar="NAMES",
        ),
    ] = None
    extend: Annotated[
        bool,
        Option("Label only the images that the newest iteration lacks, into it, with its teacher and settings."),
    ] = False
    embeddings: Annotated[
        bool, Option("Cache the teacher's own features too, and measure each image's `distance` in them.")
    ] = False
    keep_crops: KeepCrops = False
    top_k: TopK = TOP_K
    batch_size: BatchSize = None

    def check(self) -> None:
        if self.extend:
            require_unset(self, ["classes"], "with --extend, which keeps the newest iteration's teacher")
