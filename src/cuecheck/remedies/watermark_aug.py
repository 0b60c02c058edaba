"""The `watermark-aug` remedy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.matching import AsBefore
from cuecheck.treatments.redrawing import Redrawing

_FASTER = 3.0  # than the shared rate: a fixed target cannot be overfitted as a few labels can


@register("watermark-aug", revision=2)
@dataclass(frozen=True)
class WatermarkAug(Redrawing):
    """Writes random characters on images, at a random size, opacity and height."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 0.5
    font: Annotated[
        Path | None, Field(description="Default: watermark.font, else the one built in.")
    ] = None
    target: Annotated[
        Literal["labels", "model"],
        Field(description="model: learn the starting model's answers without the watermark."),
    ] = "labels"

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.watermark(model, context, self.font), chance=self.chance)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        if self.target == "labels":
            return super().apply(model, context, run)
        (treatment,) = self.treatments(model, context)
        rate = _FASTER * context.schedule.learning_rate
        context.record.notes.append(f"It matched the starting model, at a rate of {rate:g}.")
        train = cues.training_images([treatment], context)
        return context.fit(model, AsBefore(treatment.edit), train=train, learning_rate=rate)
