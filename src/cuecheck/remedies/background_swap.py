"""The `background-swap` remedy."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import MaskKind, Treatment
from cuecheck.treatments.redrawing import Redrawing


@register("background-swap", revision=1)
@dataclass(frozen=True)
class BackgroundSwap(Redrawing):
    """Puts each object on the background of a random training image."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 1.0
    masks: Annotated[
        MaskKind | None,
        Field(description="Tells object from background. Default: background.masks, else given."),
    ] = None

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.background(model, context, self.masks), chance=self.chance)]
