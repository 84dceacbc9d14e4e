"""Merging and dropping a trained network's classes, with no retraining."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class MergedHead(nn.Module):
    """This classifier has one logit for each group of another's outputs, whose probabilities it adds."""

    def __init__(self, head: nn.Module, groups: list[list[int]]) -> None:
        super().__init__()
        self.head = head
        # Each group is padded to the longest with a repeat of its first output, which `padding` then cancels.
        width = max(map(len, groups))
        self.members = nn.Buffer(torch.tensor([group + group[:1] * (width - len(group)) for group in groups]))
        self.padding = nn.Buffer(torch.arange(width) >= torch.tensor([len(group) for group in groups])[:, None])

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(x).movedim(1, -1)  # a convolutional head gives (n, classes, 1, 1)
        return logits[..., self.members].masked_fill(self.padding, -torch.inf).logsumexp(-1).movedim(-1, 1)


def merge_outputs(network: Any, groups: list[list[int]]) -> nn.Module:
    """Return a copy of a timm network with one output for each of `groups`.

    The change is made inside its classifier, so whatever runs, compiles or exports the network gets the new classes.
    """
    network = copy.deepcopy(network)
    heads = network.get_classifier()
    heads = heads if isinstance(heads, tuple) else (heads,)  # a distilled network has two
    for name, module in list(network.named_modules()):
        if module in heads:
            network.set_submodule(name, MergedHead(module, groups))
    network.num_classes = len(groups)
    merged: nn.Module = network.eval()
    return merged


def is_merged(network: nn.Module) -> bool:
    return any(isinstance(module, MergedHead) for module in network.modules())
