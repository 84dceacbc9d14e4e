"""A classifier's network in the form that inference runs: from pixels to outputs, folded, in its precision."""

from typing import Any

import torch
from torch import nn

from nslabels.vision import winograd
from nslabels.vision.folding import folded
from nslabels.vision.hardware import DTYPES
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import Normalize

# How deep the middle features are. The last ones have learnt to put every image near some class, foreign or not.
_MIDDLE = 0.7


def serving_network(classifier: Classifier, device: torch.device, precision: str, *, features: bool) -> nn.Module:
    """A copy that takes pixels on the 0 to 255 scale."""
    view, network = classifier.preprocessing, classifier.network
    whole = nn.Sequential(Normalize(view), WithFeatures(network) if features else network)
    if classifier.columns is not None:
        whole.append(_Columns(classifier.columns))
    head = network.get_classifier()  # type: ignore[operator]
    in_head = {module for part in (head if isinstance(head, tuple) else [head]) if part for module in part.modules()}
    head_names = {name for name, module in whole.named_modules() if module in in_head}
    served: Any = folded(whole, view.size).requires_grad_(False)
    for name, module in list(served.named_modules()) if precision != "fp32" else ():
        if name in head_names and isinstance(module, nn.Conv2d | nn.Linear):
            served.set_submodule(name, _FullPrecision(module))
        elif type(module) in (nn.Conv2d, nn.Linear):
            module.to(DTYPES[precision])  # or autocast converts the weights again for every batch
    result: nn.Module = served.to(device, memory_format=torch.channels_last)
    if (device.type, precision) == ("cpu", "fp32"):
        winograd.use_in(result)
    return result


class WithFeatures(nn.Module):
    """Gives one row for each image: its logits, the `width` features before them, and its pooled middle features."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.width = network, getattr(network, "head_hidden_size", None) or network.num_features
        levels = len(getattr(network, "feature_info", [])) if hasattr(network, "forward_intermediates") else 0
        self._level = round(_MIDDLE * (levels - 1)) if levels else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._level is None:
            maps, middle = self.network.forward_features(x), None
        else:
            maps, (middle,) = self.network.forward_intermediates(x, indices=[self._level])
        features = self.network.forward_head(maps, pre_logits=True).flatten(1)
        parts = self.network.forward_head(maps), features, features if middle is None else middle.float().mean((2, 3))
        return torch.cat([part.float() for part in parts], 1)


class _FullPrecision(nn.Module):
    """Keeps the head out of half precision, whose few digits would make confidences tie."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits: torch.Tensor = self.inner(x.float())
        return logits


class _Columns(nn.Module):
    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns))

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, self.columns]
