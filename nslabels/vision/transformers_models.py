"""A transformers image classifier behind timm's interface, with its image processor as timm's data config."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from nslabels.errors import NslabelsError, listing, require
from nslabels.vision.class_names import imagenet_spellings
from nslabels.vision.hub import Checkpoint, Repository, StateDict
from nslabels.vision.preprocessing import CENTER_FLOOR, Normalize, Preprocessing

ARCHITECTURE = "transformers_classifier"
_PROCESSOR = "preprocessor_config.json"
# A network is built with this many outputs, a width that no other layer has, so that its classifier can be found.
_MARKER_CLASSES = 1013
_NOT_ARCHITECTURE = ("id2label", "label2id", "num_labels", "auto_map", "attn_implementation", "transformers_version")
_MAX_PIXEL_ERROR = 0.5  # on average, of 255


class TransformersClassifier(nn.Module):
    """This is a transformers classifier whose last linear layer has been moved out to be a timm head."""

    def __init__(
        self,
        config: dict[str, Any],
        bgr: bool = False,
        num_classes: int = 0,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if "drop_path_rate" in config:
            config = config | {"drop_path_rate": drop_path_rate}
        self.body, head_name = _build(config)
        self.num_features = self.head_hidden_size = self.body.get_submodule(head_name).in_features
        self.body.set_submodule(head_name, nn.Identity())
        self.in_chans = in_chans
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)
        self._bgr = bgr
        self._interpolates = "interpolate_pos_encoding" in inspect.signature(self.body.forward).parameters
        self._own_size = to_2tuple(getattr(self.body.config, "image_size", 0))

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        """Return (n, num_features). They are pooled already, as each architecture pools in its own way."""
        # A vision transformer takes another size than its own only when asked to.
        resized = self._interpolates and tuple(x.shape[2:]) != self._own_size
        options = {"interpolate_pos_encoding": True} if resized else {}
        features: Tensor = self.body(pixel_values=x.flip(1) if self._bgr else x, return_dict=True, **options).logits
        return features

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        features: Tensor = self.head_drop(x)
        outputs: Tensor = features if pre_logits else self.head(features)
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


# timm looks this up by its name.
default_cfgs = generate_default_cfgs({ARCHITECTURE: {"num_classes": 0, "classifier": "head"}})


@register_model
def transformers_classifier(pretrained: bool = False, **options: Any) -> TransformersClassifier:
    require("config" in options, "To use a transformers model, name its folder or hf-hub:owner/repo.")
    return build_model_with_cfg(TransformersClassifier, ARCHITECTURE, pretrained, **options)


def read(repository: Repository) -> Checkpoint:
    """Describe the model in a repository. One that was saved without a classifier is a backbone, with no head."""
    transformers = _library()
    saved = repository.read_json("config.json")
    require(
        saved["model_type"] in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        f"{repository.name} is a transformers model of type {saved['model_type']}, which is not an image classifier.",
    )
    require(
        saved.get("problem_type") in (None, "single_label_classification"),
        f"{repository.name} was trained for {saved.get('problem_type')}. nslabels gives each image one class.",
    )
    require(
        not repository.local or repository.has(_PROCESSOR),
        f"The transformers model {repository.name} has no {_PROCESSOR}, which says how it sees an image. "
        "Save its image processor there too, with `save_pretrained`.",
    )
    folder = repository.file(_PROCESSOR).parent
    with _quiet():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    bgr = bool(getattr(processor, "do_flip_channel_order", False))
    preprocessing = _match_processor(processor, getattr(config, "num_channels", 3), bgr, repository.name)
    has_head = any("ForImageClassification" in name for name in config.architectures or [])
    labels = [config.id2label[index] for index in range(config.num_labels)] if has_head else []
    if spellings := imagenet_spellings(labels):
        labels = spellings[0]  # as for timm's models, so that their labels can be compared
    named = labels and not all(re.fullmatch(r"LABEL_\d+", str(label)) for label in labels)
    architecture = _architecture_only(config.to_dict())
    return Checkpoint(
        architecture=ARCHITECTURE,
        model_args={"config": architecture, "bgr": bgr},
        pretrained_cfg=vars(preprocessing)
        | {"num_classes": len(labels), "label_names": labels if named else None, "classifier": "head"}
        | {"license": repository.licence()},
        read_weights=partial(_read_weights, repository, architecture, has_head),
    )


def _library() -> Any:
    try:
        import transformers
        import transformers.models.auto.modeling_auto
    except ImportError:
        raise NslabelsError("A transformers model needs that library: run `pip install transformers`.") from None
    return transformers


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' reports and progress bars: what matters in them is checked here."""
    logging = _library().utils.logging
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _architecture_only(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without its classes, the path that it came from, or anything that names code to fetch."""
    return {
        name: _architecture_only(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not str(name).startswith("_") and name not in _NOT_ARCHITECTURE
    }


def _build(config: dict[str, Any]) -> tuple[Any, str]:
    """Return an untrained transformers classifier, and the name of its last linear layer."""
    transformers = _library()
    with _quiet():
        settings = transformers.AutoConfig.for_model(**_architecture_only(config), num_labels=_MARKER_CLASSES)
        model = transformers.AutoModelForImageClassification.from_config(
            settings, dtype=torch.float32, trust_remote_code=False
        )
    heads = [name for name, module in model.named_modules() if getattr(module, "out_features", 0) == _MARKER_CLASSES]
    require(
        len(heads) == 1,
        f"A {type(model).__name__} has {len(heads)} linear classifiers, and only models with one are supported. "
        "timm may have the same weights.",
    )
    return model, heads[0]


def _read_weights(repository: Repository, config: dict[str, Any], has_head: bool) -> StateDict:
    location, _, revision = (repository.location, "", "") if repository.local else repository.location.partition("@")
    with _quiet():
        model, report = _library().AutoModelForImageClassification.from_pretrained(
            location,
            revision=revision or None,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    with torch.device("meta"):
        _, head_name = _build(config)
    missing = [name for name in report["missing_keys"] if has_head or not name.startswith(f"{head_name}.")]
    require(not missing, f"The weights of {repository.name} lack {listing(sorted(missing), 3)}.")

    head = model.get_submodule(head_name)
    model.set_submodule(head_name, nn.Identity())
    weights: StateDict = model.state_dict(prefix="body.")
    if has_head:
        bias = torch.zeros(head.out_features) if head.bias is None else head.bias.detach()
        weights |= {"head.weight": head.weight.detach(), "head.bias": bias}
    return weights


def _match_processor(processor: Any, channels: int, bgr: bool, name: str) -> Preprocessing:
    """Return the preprocessing that does what an image processor does.

    Each processor reads its settings in its own way, so we try what they could mean on a test image.
    """

    def process(image: Image.Image) -> Tensor:
        pixels: Tensor = processor(image.convert("L" if channels == 1 else "RGB"), return_tensors="pt")["pixel_values"]
        return pixels.flip(1) if bgr else pixels

    # Normalisation is affine, so black and white give its two constants.
    black, white = (process(Image.new("RGB", (64, 64), colour))[0].double() for colour in ("black", "white"))
    std = 1 / (white - black).mean((1, 2))
    mean = -black.mean((1, 2)) * std
    _, height, width = black.shape

    blotches = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    image = Image.fromarray(blotches).resize((2 * width + 11, 3 * height // 2), Image.Resampling.BICUBIC)
    expected = process(image)

    def error(candidate: Preprocessing) -> float:
        pixels = Normalize(candidate)(candidate.crop_one(image)[None])
        return (
            float((pixels - expected).abs().mean() * 255 * std.mean()) if pixels.shape == expected.shape else math.inf
        )

    settings = itertools.product(_crop_fractions(processor, height), ("squash", CENTER_FLOOR), ("bilinear", "bicubic"))
    candidates = [
        Preprocessing(
            input_size=(channels, height, width),
            interpolation=interpolation,
            mean=tuple(mean.round(decimals=6).tolist()),
            std=tuple(std.round(decimals=6).tolist()),
            crop_pct=crop_pct,
            crop_mode=crop_mode,
        )
        for crop_pct, crop_mode, interpolation in settings
    ]
    best = min(candidates, key=error)
    require(
        error(best) < _MAX_PIXEL_ERROR,
        f"The {type(processor).__name__} of {name} is not supported: it does more than a bilinear or bicubic resize, "
        "a centre crop and normalisation.",
    )
    return best


def _crop_fractions(processor: Any, crop: int) -> list[float]:
    """Return the values of timm's `crop_pct` that a processor's settings could mean, for a crop of this height."""
    size = getattr(processor, "size", None) or {}
    side = size.get("shortest_edge") or size.get("height") or crop
    resized = {crop, side, int(side / (getattr(processor, "crop_pct", None) or 0.875))}
    # timm divides by the fraction and rounds down, so it must not be the least bit too large.
    return [
        crop / each if int(crop / (crop / each)) == each else math.nextafter(crop / each, 0) for each in sorted(resized)
    ]
