"""What a plug-in may ask of a model."""

from enum import StrEnum


class Need(StrEnum):
    GRADIENTS = "gradients"
    FEATURES = "features"  # a last linear layer, and what goes into it
