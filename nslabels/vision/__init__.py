"""All that needs torch, bar the trainer. Importing it registers the small-image networks with timm."""

from nslabels.vision import small_net

__all__ = ["small_net"]
