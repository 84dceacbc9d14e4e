"""All that needs torch, except the trainer. Importing it registers the small-image networks with timm."""

from nslabels.vision import nsnet

__all__ = ["nsnet"]
