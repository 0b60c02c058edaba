"""The `watermark-aug` remedy, and the repair that `auto` and `lle` use."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.text import counted
from cuecheck.cues.watermark.probe import random_texts
from cuecheck.data.batch import Batch
from cuecheck.data.joining import JoinedImages
from cuecheck.edits.base import picks, quick_uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.augmentation import (
    Augmentation,
    Chance,
    EqualisingRemedy,
    SelfDistillation,
    fit_distilled,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.feeds import Sampling
from cuecheck.training.repair import DrawnRepair

_FASTER = 3.0  # than the shared rate: a fixed target cannot be overfitted as a few labels can
_RESTRAINT = 0.7


def watermark(model: Classifier, context: Context, font: Path | None = None) -> Augmentation:
    font = font or context.of_probe("watermark", "font")
    edit = context.once(("watermark", font), lambda: RandomWatermark.drawn(model.spec.shape, font))
    return Augmentation("watermark", edit, order=50)  # text lies on top of all else


@register("watermark-aug", revision=5)
@dataclass(frozen=True)
class WatermarkAug(EqualisingRemedy):
    """Writes random characters on images, at a random size, opacity and height."""

    chance: Chance = 1.0
    font: Annotated[
        Path | None, Field(description="Default: watermark.font, else the one built in.")
    ] = None
    target: Annotated[
        Literal["labels", "model"],
        Field(
            description="model: learn the starting model's answers without the watermark, on any "
            "--unlabelled images too."
        ),
    ] = "labels"

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        if self.target == "model" and not context.knows_task:
            raise InputError(
                "watermark-aug.target=model needs a model that knows these classes, and "
                f"{model.source} is untrained or has a new head. Leave the setting out."
            )
        return [replace(watermark(model, context, self.font), chance=self.chance)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        if self.target == "labels":
            return super().apply(model, context, run)
        (augmentation,) = self.augmentations(model, context)
        train, sampling = training_images([augmentation], context), None
        if more := context.production_sample():
            train = JoinedImages(train, more)
            sampling = Sampling(weights=np.ones(len(train)))  # or their label, 0, would be balanced
            context.record.notes.append(
                f"It also learned from {counted(len(more), 'unlabelled image')}."
            )
        objective = SelfDistillation(augmentation.edit, restraint=_RESTRAINT)
        return fit_distilled(model, objective, context, train, sampling, _FASTER)


class WatermarkRepair(DrawnRepair):
    probe = "watermark"
    order = 50

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return watermark(model, context)


@dataclass(frozen=True)
class RandomWatermark:
    """Writes random characters at a random size, opacity and height (Li et al., 2023)."""

    cue: ClassVar[str] = "watermark"
    texts: NDArray[np.uint8]  # [texts, h, W]

    @classmethod
    def drawn(cls, shape: tuple[int, int], font: Path | None = None) -> "RandomWatermark":
        return cls(random_texts(shape, font))

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        which, strength, place = quick_uniform(seeds, 3).T
        height, tall = batch.images.shape[2], self.texts.shape[1]
        texts = torch.from_numpy(self.texts)[picks(which, len(self.texts))]
        opacity = (0.1 + 0.8 * strength)[:, None, None] / 255
        rows = picks(0.1 + 0.8 * place, height)[:, None] + torch.arange(tall)
        ink = torch.zeros(len(seeds), height + tall, batch.images.shape[3])
        ink[torch.arange(len(seeds))[:, None], rows] = texts * opacity
        white = batch.images.new_ones(())
        return batch.with_images(batch.images.lerp(white, ink[:, None, :height].to(batch.images)))
