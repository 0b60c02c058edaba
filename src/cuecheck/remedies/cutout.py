"""Cutout (DeVries and Taylor, 2017)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cuecheck.interventions.redraw import Cutout
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.redrawing import Redrawing


@register("cutout", revision=1)
@dataclass(frozen=True)
class CutoutRemedy(Redrawing):
    """Fills a random box with the mean colour."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 0.1

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [Treatment("occlusion", Cutout(model.spec.mean), self.chance)]
