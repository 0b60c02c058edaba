"""The `colour-aug` remedy."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.redrawing import Redrawing


@register("colour-aug", revision=1)
@dataclass(frozen=True)
class ColourAug(Redrawing):
    """Takes away each image's colour cast, turns its hue, and gives it a random cast."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 1.0
    strength: Annotated[
        float, Field(ge=0, le=1, description="The longest cast, as a shift in RGB.")
    ] = 0.4
    hue: Annotated[bool, Field(description="Whether to turn hues too.")] = True

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.colour(self.strength, self.hue), chance=self.chance)]
