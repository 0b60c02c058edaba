"""The `colour-aug` remedy and its edit, and the repair that `auto` and `lle` use."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.spec import is_small
from cuecheck.cues.colour.probe import hue_turned
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation, Chance, EqualisingRemedy
from cuecheck.training.context import Context
from cuecheck.training.repair import DrawnRepair


def colour(strength: float = 0.4, hue: bool = True) -> Augmentation:
    return Augmentation("colour", RandomColour(strength, hue), order=30)


@register("colour-aug", revision=2)
@dataclass(frozen=True)
class ColourAug(EqualisingRemedy):
    """Takes away each image's colour cast, turns its hue, and gives it a random cast."""

    chance: Chance = 1.0
    strength: Annotated[
        float, Field(ge=0, le=1, description="The longest cast, as a shift in RGB.")
    ] = 0.4
    hue: Annotated[bool, Field(description="Whether to turn hues too.")] = True

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [replace(colour(self.strength, self.hue), chance=self.chance)]


class ColourRepair(DrawnRepair):
    """Gives other images the tint that was found, or else redraws every image's colours."""

    probe = "colour"
    order = 30

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        # In a small image, the colour that a cast stands for may be the object's own.
        size = audit.subject.model.preprocessing.shape
        return None if is_small(size) else found.key

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return colour()

    def usual_targets(self, context: Context) -> list[str]:
        return []  # colour often belongs to the object

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return []


@dataclass(frozen=True)
class RandomColour:
    """Takes away an image's own cast, turns its hue, and gives it a cast of up to `strength`."""

    cue: ClassVar[str] = "colour"
    strength: float = 0.4
    hue: bool = True

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        turn, direction, size = quick_uniform(seeds, 3).T
        phases = 2 * torch.pi * (direction[:, None] + torch.arange(3) / 3)
        cast = self.strength * size[:, None] * phases.cos() * (2 / 3) ** 0.5
        images = hue_turned(batch.images, 360 * turn[:, None]) if self.hue else batch.images
        own = images.mean((2, 3))
        return batch.with_images(shifted(images, cast.to(own) - own + own.mean(1, keepdim=True)))


def shifted(images: Tensor, shifts: Tensor) -> Tensor:
    """Adds one colour to all the images, or one of [N, 3] colours to each."""
    return (images + shifts.to(images)[..., None, None]).clamp_(0, 1)
