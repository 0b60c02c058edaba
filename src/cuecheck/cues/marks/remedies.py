"""The `overlay-aug` remedy, and the repairs that `auto` and `lle` use."""

from collections.abc import Collection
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
from cuecheck.cues.marks.repeating import Mark, RedrawMarks
from cuecheck.cues.marks.view import ArtefactsView, artefact_classes
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation, AugmentingRemedy, Chance
from cuecheck.training.context import Context
from cuecheck.training.repair import Repair

_SCALES = (0.7, 0.85, 1.0, 1.2, 1.4)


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
    return Augmentation("overlay", edit, 0.8, "overlay", order=40)


@register("overlay-aug", revision=1)
@dataclass(frozen=True)
class OverlayAug(AugmentingRemedy):
    """Pastes your stamp on images of every class, at random sizes and places."""

    chance: Chance = 0.8
    image: Annotated[Path | None, Field(description="The stamp. Default: overlay.image.")] = None
    scale: Annotated[
        float | None, Field(gt=0, le=1, description="Its usual size. Default: overlay.scale.")
    ] = None

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [replace(overlay(model, context, self.image, self.scale), chance=self.chance)]


class OverlayRepair(Repair):
    probe = "overlay"

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return overlay(model, context)

    def usual_targets(self, context: Context) -> list[str]:
        return ["overlay"] if context.of_probe("overlay", "image") else []


class ArtefactsRepair(Repair):
    """Redraws the marks that repeat."""

    probe = "artefacts"
    retries_on_training = True  # they hold the same marks, and more copies of them

    def targets(self, context: Context) -> list[str]:
        return []  # only a search can say what to edit

    def is_audited(self, probes: Collection[str], given: Collection[str], labels: bool) -> bool:
        return self.probe in probes

    def faults(self, audit: AuditRecord) -> list[str]:
        if (result := audit.results[self.probe]).verdict != "relies":
            return []
        details = ArtefactsView().read(result)
        scenery = details.flagged("apart") and not details.flagged("repeats")
        return ["background" if scenery else self.probe]

    def accuracies(self, audit: AuditRecord) -> list[float]:
        classes = artefact_classes(audit.results[self.probe]).values()
        return [1 - max((j.estimates["excess"].value or 0 for j in classes), default=0)]

    def equaliser(
        self,
        target: str,
        audit: AuditRecord,
        earlier: Augmentation | None,
        model: Classifier,
        context: Context,
    ) -> Augmentation | None:
        known = earlier.edit.marks if earlier and isinstance(earlier.edit, RedrawMarks) else ()
        new = [mark for mark in _flagged_marks(audit) if not any(map(mark.is_like, known))]
        edit = RedrawMarks((*known, *new))
        # Marks must be found before other edits disturb them.
        return Augmentation(self.probe, edit, probe=self.probe, order=10) if new else None


def _flagged_marks(audit: AuditRecord) -> list[Mark]:
    result = audit.results["artefacts"]
    return [
        Mark.read(audit.arrays[result.exhibits[EXAMPLES]], f"{region.number}:")
        for region in ArtefactsView().read(result).flagged("repeats")
    ]
