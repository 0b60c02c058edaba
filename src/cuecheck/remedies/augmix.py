"""AugMix (Hendrycks et al., 2020)."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal
import copy
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.files import Arrays
from cuecheck.core.need import Need
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.groups import attributes_of, combinations, domains_of, equal_rows
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.evidence import paired
from cuecheck.evidence.masks import regions_of
from cuecheck.interventions.base import generators
from cuecheck.interventions.recompose import OtherClassFilter
from cuecheck.interventions.redraw import Cutout
from cuecheck.interventions.swap import box_around
from cuecheck.learned.frequency.gradient import gradient_search
from cuecheck.learned.frequency.imported import read_masks
from cuecheck.learned.frequency.task import Goal, SearchTask
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.record import Stage
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.fit import Sampling
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments import cues
from cuecheck.treatments.cues import MaskKind, Treatment
from cuecheck.treatments.ensemble import fit_ensemble
from cuecheck.treatments.labelled import Labelled, fit_worst_group
from cuecheck.treatments.mixing import Mixed
from cuecheck.treatments.redrawing import Redrawing, Unconditional, fit_redrawn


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
        blends = torch.cat([self.augment(part) for part in levels.split(min(_TOGETHER, len(images)))]) / 255
        logits = student(step.encoded(torch.cat([images, blends]))).unflatten(0, (3, -1))
        return functional.cross_entropy(logits[0], step.labels) + self.weight * jensen_shannon(logits)


@register("augmix", revision=1)
@dataclass(frozen=True)
class AugMix(Unconditional):
    """Asks for the same answer on an image and on two random blends of its augmentations."""

    severity: Annotated[int, Field(ge=1, le=10, description="Of each augmentation.")] = 1
    consistency: Annotated[float, Field(ge=0, description="The weight of the Jensen-Shannon divergence.")] = 12.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Consistent(self.severity, self.consistency))
