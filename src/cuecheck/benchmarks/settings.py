"""Settings that several benchmarks have."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from cuecheck.core.spec import SMALLEST_SIDE

DataOrShapes = Annotated[
    Path | None, Field(description="Class folders or a manifest. Default: drawn shapes.")
]
Columns = Annotated[
    tuple[str, ...], Field(description="The manifest's roles, as in label=breed,unit=patient.")
]
MaskValues = Annotated[str, Field(description="Which of a mask's values are the object.")]
HeldOut = Annotated[
    float, Field(gt=0, le=0.33, description="Share taken for each split that the data lacks.")
]
Side = Annotated[
    int | None,
    Field(ge=SMALLEST_SIDE, le=2048, description="Side. Default: the data's, or 224 if mixed."),
]


class Recipe:
    def _given(self, name: str) -> bool:
        """Whether the setting differs from its default."""
        return bool(getattr(self, name) != getattr(type(self), name))
