"""The `overlay-aug` remedy."""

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


@register("overlay-aug", revision=1)
@dataclass(frozen=True)
class OverlayAug(Redrawing):
    """Pastes your stamp on images of every class, at random sizes and places."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 0.8
    image: Annotated[Path | None, Field(description="The stamp. Default: overlay.image.")] = None
    scale: Annotated[
        float | None, Field(gt=0, le=1, description="Its usual size. Default: overlay.scale.")
    ] = None

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.overlay(model, context, self.image, self.scale), chance=self.chance)]
