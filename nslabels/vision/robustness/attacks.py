"""Untargeted attacks within an L-infinity distance `eps`, on pixels from 0 to 255."""

import torch
from torch import Tensor, nn

_PGD_DISTANCE = 2.5  # all of PGD's steps together, in units of eps


def fgsm(network: nn.Module, pixels: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Return the images after the fast gradient sign method's one step."""
    return (pixels + eps * _grad_sign(network, pixels, labels)).clamp(0, 255)


def pgd(network: nn.Module, pixels: Tensor, labels: Tensor, eps: float, start: Tensor, steps: int) -> Tensor:
    """Return the images after projected gradient descent. `start` is where in the ball to begin, from -1 to 1."""
    low = (pixels - eps).clamp(min=0)
    high = (pixels + eps).clamp(max=255)
    attacked = (pixels + eps * start).clamp(low, high)
    for _ in range(steps):
        attacked = (attacked + _PGD_DISTANCE * eps / steps * _grad_sign(network, attacked, labels)).clamp(low, high)
    return attacked


@torch.enable_grad()
def _grad_sign(network: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
    """Return the sign of the cross-entropy's gradient.

    The log odds against the label have that same sign, but do not round to zero for a model that is very sure.
    """
    pixels = pixels.detach().requires_grad_()
    logits = network(pixels)
    column = labels[:, None]
    odds = logits.scatter(1, column, -torch.inf).logsumexp(1) - logits.gather(1, column)[:, 0]
    return torch.autograd.grad(odds.sum(), pixels)[0].sign()
