"""Spectral decoupling (Pezeshki et al., 2021), which takes the place of weight decay."""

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


class SmallLogits(Objective):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty

    def forward(self, student: Student, step: Step) -> Tensor:
        logits = student(step.inputs())
        loss: Tensor = functional.cross_entropy(logits, step.labels) + self.penalty * logits.square().mean()
        return loss


@register("spectral-decoupling", revision=1)
@dataclass(frozen=True)
class SpectralDecoupling(Unconditional):
    """Penalises large logits, so that weaker features keep learning."""

    penalty: Annotated[float | None, Field(ge=0, description="On the mean squared logit. Default: 0.1; 0.0001 above 100 classes.")] = None

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        penalty = self.penalty
        if penalty is None:
            penalty = 0.1 if model.outputs <= 100 else 1e-4
        return context.fit(model, SmallLogits(penalty), weight_decay=0.0)
