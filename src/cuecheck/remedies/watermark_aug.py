"""The `watermark-aug` remedy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.redrawing import Redrawing


@register("watermark-aug", revision=1)
@dataclass(frozen=True)
class WatermarkAug(Redrawing):
    """Writes random characters on images, at a random size, opacity and height."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 0.5
    font: Annotated[
        Path | None, Field(description="Default: watermark.font, else the system's.")
    ] = None

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.watermark(model, context, self.font), chance=self.chance)]
