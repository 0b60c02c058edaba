"""The `overlay-aug` remedy, and the repairs that `auto` and `lle` use."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.cues.marks.overlay import USUAL_SCALE, fitted, own_scale, pasted, read_stamp
from cuecheck.cues.marks.view import artefact_classes
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import offers
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation, Chance, EqualisingRemedy, fit_equalised
from cuecheck.training.context import Context
from cuecheck.training.equalising import WhereLacking
from cuecheck.training.findings import Lead
from cuecheck.training.repair import DrawnRepair, Repair

_SCALES = (0.7, 0.85, 1.0, 1.2, 1.4)
_NEARLY_ALL = 0.75


@dataclass(frozen=True)
class RandomStamp:
    """Pastes the stamp at random sizes and places, at times twice so that two mark no class."""

    cue: ClassVar[str] = "overlay"
    sizes: tuple[NDArray[np.float32], ...]

    @classmethod
    def of(cls, stamp: Image.Image, shape: tuple[int, int], scale: float) -> "RandomStamp":
        if scale == USUAL_SCALE and own_scale(stamp):  # it was found at that size, and at no other
            return cls((fitted(stamp, shape),))
        return cls(tuple(fitted(stamp, shape, min(scale * factor, 1)) for factor in _SCALES))

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images.clone(), quick_uniform(seeds, 7).tolist()
        layers = [torch.from_numpy(rgba).to(images) for rgba in self.sizes]
        for image, (again, *rest) in zip(images, draws, strict=True):
            for size, down, across in (rest[:3], rest[3:])[: 1 + (again < 0.3)]:
                pasted(image, layers[int(size * len(layers))], down, across)
        return batch.with_images(images)


def overlay(
    model: Classifier, context: Context, image: Path | None = None, scale: float | None = None
) -> Augmentation:
    scale = scale or context.of_probe("overlay", "scale")
    if (image := image or context.of_probe("overlay", "image")) is None:
        raise UnmetNeedError("It needs a picture of the stamp: --set overlay.image=FILE.")
    edit = RandomStamp.of(read_stamp(image), model.spec.shape, scale)
    return Augmentation("overlay", edit, 1.0, "overlay", order=40)


@register("overlay-aug", revision=2)
@dataclass(frozen=True)
class OverlayAug(EqualisingRemedy):
    """Pastes your stamp on every image that lacks it, at random sizes and places."""

    chance: Chance = 1.0
    image: Annotated[Path | None, Field(description="The stamp. Default: overlay.image.")] = None
    scale: Annotated[
        float | None, Field(gt=0, le=1, description="Its usual size. Default: overlay.scale.")
    ] = None

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [replace(overlay(model, context, self.image, self.scale), chance=self.chance)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        (stamping,), train = self.augmentations(model, context), context.train.without_masks()
        assert isinstance(stamping.edit, RandomStamp)
        usual = stamping.edit.sizes[len(stamping.edit.sizes) // 2]
        held = offers.stamp_likeness(usual, model, train, run) > offers.ALIKE
        if held.mean() < _NEARLY_ALL:  # or else it matches anything, as a plain patch does
            edit = WhereLacking.of(train, train.select(~held), stamping.edit, train)
            stamping = replace(stamping, edit=edit)
        return fit_equalised(model, [stamping], context)


class OverlayRepair(DrawnRepair):
    probe = "overlay"
    order = 40

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return overlay(model, context)

    def usual_targets(self, context: Context) -> list[str]:
        return ["overlay"] if context.of_probe("overlay", "image") else []


class ArtefactsRepair(Repair):
    """Erases each image's own mark, and pastes a copy on every image."""

    probe = "artefacts"
    needs_search = True

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        if earlier or not (edit := lead.found and lead.found.cause.redrawing):
            return super().equaliser(lead, earlier, model, context)
        return Augmentation(self.probe, edit, probe=self.probe, order=10)

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        return found.key if found.cause.equaliser else "background"  # a region beside the object

    def faults(self, audit: AuditRecord) -> list[str]:
        return []  # every finding has a cause

    def accuracies(self, audit: AuditRecord) -> list[float]:
        classes = artefact_classes(audit.results[self.probe]).values()
        return [1 - max((j.estimates["excess"].value or 0 for j in classes), default=0)]
