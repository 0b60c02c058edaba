"""AugMix (Hendrycks et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.augmenting import Consistency, Severity, in_groups, jensen_shannon
from cuecheck.treatments.redrawing import Unconditional


class Consistent(Objective):
    def __init__(self, severity: int, weight: float) -> None:
        super().__init__()
        self.augment, self.weight = v2.AugMix(severity, all_ops=False), weight

    def forward(self, student: Student, step: Step) -> Tensor:
        images = step.batch.images
        blends = in_groups(self.augment, images, copies=2)
        logits = student(step.encoded(torch.cat([images, blends]))).unflatten(0, (3, -1))
        return functional.cross_entropy(logits[0], step.labels) + self.weight * jensen_shannon(
            logits
        )


@register("augmix", revision=1)
@dataclass(frozen=True)
class AugMix(Unconditional):
    """Asks for the same answer on an image and on two random blends of its augmentations."""

    severity: Severity = 1
    consistency: Consistency = 12.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Consistent(self.severity, self.consistency))
