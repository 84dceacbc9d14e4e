"""A fast residual network for images of 28 to 64 px, where ImageNet stems throw away too much."""

from typing import Any

import torch
from timm.layers import ClassifierHead, DropPath
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn


def _conv(before: int, after: int, *, pool: bool = False) -> nn.Sequential:
    # Pooling before the norm and the activation quarters their cost.
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


class _Stage(nn.Module):
    def __init__(self, before: int, after: int, drop_path: float) -> None:
        super().__init__()
        self.down = _conv(before, after, pool=True)
        self.branch = nn.Sequential(_conv(after, after), _conv(after, after), DropPath(drop_path))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return torch.add(x, self.branch(x))


class SmallNet(nn.Module):
    """This has a stem of `width` channels, then three stages that each halve the size and double the width."""

    def __init__(
        self,
        width: int,
        num_classes: int = 10,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.in_chans = in_chans
        self.num_features = self.head_hidden_size = 8 * width
        self.stem = _conv(in_chans, width)
        self.stages = nn.Sequential(
            *(_Stage(width * 2**i, width * 2 ** (i + 1), drop_path_rate * (i + 1) / 3) for i in range(3))
        )
        self.feature_info = [{"num_chs": width * 2**i, "reduction": 2**i} for i in range(4)]
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate)

    def get_classifier(self) -> nn.Module:
        return self.head.get_submodule("fc")

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_features(self, x: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.stages(self.stem(x))
        return features

    def forward_intermediates(self, x: torch.Tensor, indices: list[int]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-1], [maps[index] for index in indices]

    def forward_head(self, x: torch.Tensor, pre_logits: bool = False) -> torch.Tensor:
        logits: torch.Tensor = self.head(x, pre_logits=pre_logits)
        return logits

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward_head(self.forward_features(x))


_CONFIG = {
    "num_classes": 10,
    "input_size": (3, 32, 32),
    "crop_pct": 1.0,
    "interpolation": "bicubic",
    "mean": (0.5, 0.5, 0.5),
    "std": (0.25, 0.25, 0.25),
    "first_conv": "stem.0",
    "classifier": "head.fc",
}
# timm looks these up by this name.
default_cfgs = generate_default_cfgs(dict.fromkeys(["nsnet16", "nsnet32", "nsnet64"], _CONFIG))


def _build(width: int, pretrained: bool, options: dict[str, Any]) -> SmallNet:
    return build_model_with_cfg(SmallNet, f"nsnet{width}", pretrained, width=width, **options)


@register_model
def nsnet16(pretrained: bool = False, **options: Any) -> SmallNet:
    return _build(16, pretrained, options)


@register_model
def nsnet32(pretrained: bool = False, **options: Any) -> SmallNet:
    return _build(32, pretrained, options)


@register_model
def nsnet64(pretrained: bool = False, **options: Any) -> SmallNet:
    return _build(64, pretrained, options)
