"""This package has all that needs torch, except the trainer. Importing it registers our architectures with timm."""

from nslabels.vision import nsnet, transformers_models

__all__ = ["nsnet", "transformers_models"]
