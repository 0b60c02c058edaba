"""What a plug-in may ask of a model."""

from enum import StrEnum


class Need(StrEnum):
    GRADIENTS = "gradients"
