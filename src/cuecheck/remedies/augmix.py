"""AugMix (Hendrycks et al., 2020)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.redrawing import Unconditional

_TOGETHER = 32  # images that share a chain of operations, though not its weights


def jensen_shannon(logits: Tensor) -> Tensor:
    """Between the [views, N, classes] predictions, as a mean over images."""
    each = logits.log_softmax(2)
    mixture = each.exp().mean(0).clamp_min(1e-7).log()
    return (each.exp() * (each - mixture)).sum(2).mean()


class Consistent(Objective):
    def __init__(self, severity: int, weight: float) -> None:
        super().__init__()
        self.augment, self.weight = v2.AugMix(severity, all_ops=False), weight

    def forward(self, student: Student, step: Step) -> Tensor:
        images = step.batch.images
        levels = (images * 255).round().byte().contiguous().repeat(2, 1, 1, 1)
        blends = (
            torch.cat([self.augment(part) for part in levels.split(min(_TOGETHER, len(images)))])
            / 255
        )
        logits = student(step.encoded(torch.cat([images, blends]))).unflatten(0, (3, -1))
        return functional.cross_entropy(logits[0], step.labels) + self.weight * jensen_shannon(
            logits
        )


@register("augmix", revision=1)
@dataclass(frozen=True)
class AugMix(Unconditional):
    """Asks for the same answer on an image and on two random blends of its augmentations."""

    severity: Annotated[int, Field(ge=1, le=10, description="Of each augmentation.")] = 1
    consistency: Annotated[
        float, Field(ge=0, description="The weight of the Jensen-Shannon divergence.")
    ] = 12.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Consistent(self.severity, self.consistency))
