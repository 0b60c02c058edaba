"""The `colour-aug` remedy, and the repair that `auto` and `lle` use."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from cuecheck.cues.colour.edits import RandomColour
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation, AugmentingRemedy
from cuecheck.training.context import Context
from cuecheck.training.repair import Repair


def colour(strength: float = 0.4, hue: bool = True) -> Augmentation:
    return Augmentation("colour", RandomColour(strength, hue), order=30)


@register("colour-aug", revision=1)
@dataclass(frozen=True)
class ColourAug(AugmentingRemedy):
    """Takes away each image's colour cast, turns its hue, and gives it a random cast."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 1.0
    strength: Annotated[
        float, Field(ge=0, le=1, description="The longest cast, as a shift in RGB.")
    ] = 0.4
    hue: Annotated[bool, Field(description="Whether to turn hues too.")] = True

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [replace(colour(self.strength, self.hue), chance=self.chance)]


class ColourRepair(Repair):
    probe = "colour"

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return colour()

    def usual_targets(self, context: Context) -> list[str]:
        return []  # colour often belongs to the object

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return []
