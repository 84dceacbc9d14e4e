"""All that needs torch, bar the trainer. Importing it registers the small-image networks with timm."""

__all__ = ["small_net"]
