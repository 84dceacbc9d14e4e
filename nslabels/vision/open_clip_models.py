"""An open_clip model's image tower as a timm network, with open_clip's preprocessing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import safe_open
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.layers import to_2tuple

from nslabels.errors import NslabelsError, listing, require
from nslabels.vision.hub import Checkpoint, Repository, StateDict

CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")
_CROP_MODES = {"shortest": "center", "squash": "squash"}
_VIT_NAMES = {768: "base", 1024: "large", 1280: "huge", 1408: "giant", 1664: "gigantic"}
# The settings of open_clip's own ViT that timm's has too, or that only training uses.
_VIT_SETTINGS = {"image_size", "patch_size", "width", "layers", "head_width", "mlp_ratio", "patch_dropout"}


@dataclass(frozen=True)
class OpenClipModel:
    """This reads the parts of an open_clip checkpoint that are asked for, without importing open_clip."""

    repository: Repository
    model_cfg: dict[str, Any]
    preprocess_cfg: dict[str, Any]

    @classmethod
    def read(cls, repository: Repository) -> "OpenClipModel":
        config = repository.read_json(CONFIG)
        require("vision_cfg" in config.get("model_cfg", {}), f"The {CONFIG} of {repository.name} has no image tower.")
        return cls(repository, config["model_cfg"], config.get("preprocess_cfg", {}))

    @property
    def weights_file(self) -> Path:
        return self.repository.file(*_WEIGHTS)

    def tensors(self, *prefixes: str) -> StateDict:
        """Return the tensors whose names start with one of `prefixes`, in fp32."""
        file = self.weights_file
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                names = list(opened.keys())
                return {name: opened.get_tensor(name).float() for name in names if name.startswith(prefixes)}
        everything = timm.models.load_state_dict(str(file), weights_only=True)
        return {name: tensor.float() for name, tensor in everything.items() if name.startswith(prefixes)}

    def image_tower(self) -> Checkpoint:
        """Return the image tower up to its pooled features. It has no head: see `projection`."""
        architecture, model_args = self._timm_architecture()
        resize_mode = self.preprocess_cfg.get("resize_mode", "shortest")
        require(
            resize_mode in _CROP_MODES,
            f"{self.repository.name} resizes images in open_clip's {resize_mode} mode, which is not supported.",
        )
        defaults: Any = timm.get_pretrained_cfg(architecture)
        pretrained_cfg = {
            "input_size": (3, *to_2tuple(self.model_cfg["vision_cfg"].get("image_size", 224))),
            "fixed_input_size": defaults.fixed_input_size,
            "interpolation": self.preprocess_cfg.get("interpolation", "bicubic"),
            "mean": tuple(self.preprocess_cfg.get("mean", OPENAI_CLIP_MEAN)),
            "std": tuple(self.preprocess_cfg.get("std", OPENAI_CLIP_STD)),
            "crop_pct": 1.0,
            "crop_mode": _CROP_MODES[resize_mode],
            "num_classes": 0,
            "first_conv": defaults.first_conv,
            "classifier": defaults.classifier,
            "license": self.repository.licence(),
        }
        return Checkpoint(
            architecture=architecture,
            model_args=model_args,
            pretrained_cfg=pretrained_cfg,
            read_weights=self._image_weights,
        )

    def projection(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and bias that take the image tower's pooled features to the space shared with texts."""
        vision_cfg = self.model_cfg["vision_cfg"]
        width = self.model_cfg["embed_dim"]
        if not vision_cfg.get("timm_model_name"):
            return self.tensors("visual.proj")["visual.proj"].T, torch.zeros(width)
        kind = vision_cfg.get("timm_proj", "linear")
        if kind == "none":
            return torch.eye(width), torch.zeros(width)
        require(
            kind != "mlp", f"{self.repository.name} projects images with an MLP, which no linear head can stand for."
        )
        prefix = "visual.head.proj." if kind == "linear" else self._trunk_head()
        found = self.tensors(prefix)
        return found[f"{prefix}weight"], found.get(f"{prefix}bias", torch.zeros(width))

    def _timm_architecture(self) -> tuple[str, dict[str, Any]]:
        vision_cfg = self.model_cfg["vision_cfg"]
        if architecture := vision_cfg.get("timm_model_name"):
            pool = vision_cfg.get("timm_pool", "avg")
            if pool in ("abs_attn", "rot_attn") or not timm.is_model(architecture):
                raise self._unsupported(f"a {architecture} with {pool} pooling")
            model_args = dict(vision_cfg.get("timm_model_kwargs") or {})
            return architecture, model_args | ({"global_pool": pool} if pool else {})

        if not isinstance(vision_cfg.get("layers", 12), int):
            raise self._unsupported("a modified ResNet")
        if others := sorted(name for name, value in vision_cfg.items() if value and name not in _VIT_SETTINGS):
            raise self._unsupported(f"a ViT with {listing(others)}")
        width = vision_cfg.get("width", 768)
        patch_size = vision_cfg.get("patch_size", 16)
        # The arguments decide the network. The name is for people to read.
        architecture = f"vit_{_VIT_NAMES.get(width)}_patch{patch_size}_clip_224"
        return architecture if timm.is_model(architecture) else "vit_base_patch16_clip_224", {
            "patch_size": patch_size,
            "embed_dim": width,
            "depth": vision_cfg.get("layers", 12),
            "num_heads": width // vision_cfg.get("head_width", 64),
            "mlp_ratio": vision_cfg.get("mlp_ratio", 4.0),
            "act_layer": "quick_gelu" if self.model_cfg.get("quick_gelu") else "gelu",
        }

    def _image_weights(self) -> StateDict:
        if not self.model_cfg["vision_cfg"].get("timm_model_name"):
            # timm renames the tensors of open_clip's own ViT as it loads them.
            return {name: tensor for name, tensor in self.tensors("visual.").items() if name != "visual.proj"}
        return {
            name.removeprefix("visual.trunk."): tensor
            for name, tensor in self.tensors("visual.trunk.").items()
            if not name.startswith(self._trunk_head())
        }

    def _trunk_head(self) -> str:
        """Return the prefix of the timm classifier's tensors, which some towers use as their projection."""
        defaults: Any = timm.get_pretrained_cfg(self.model_cfg["vision_cfg"]["timm_model_name"])
        return f"visual.trunk.{defaults.classifier}."

    def _unsupported(self, tower: str) -> NslabelsError:
        return NslabelsError(
            f"The image tower of {self.repository.name} is {tower}, which has no equal in timm. "
            "Name another open_clip model, such as hf-hub:timm/ViT-B-16-SigLIP."
        )
