"""Environment inference for invariant learning (Creager et al., 2021)."""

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


def scale_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's derivative of cross-entropy in a factor on its logits, at 1."""
    return (logits.softmax(1) * (logits - logits.gather(1, labels[:, None]))).sum(1)


@register("eiil", revision=1)
@dataclass(frozen=True)
class Eiil(Unconditional):
    """Trains briefly, infers two environments from that model, then runs GroupDRO on them."""

    epochs: Annotated[float, Field(gt=0, description="Of the first stage.")] = 1.0
    step_size: Annotated[float, Field(ge=0, description="How fast the groups' weights move.")] = 0.01

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        first = context.fit(model, Objective(), stage="first stage", steps=context.epoch_steps(self.epochs), select="last")

        def work(rows: Index, batch: Batch) -> Arrays:
            slopes = scale_gradient(run.logits(first, batch.images), batch.labels)
            return {"slope": slopes.cpu().numpy()}

        # The soft split's objective is convex, so its maximum is a corner: the slope's sign.
        environment = run.map(first, context.train, work, "eiil")["slope"] > 0
        context.record.notes.append(f"The second environment has {int(environment.sum()):,} images.")
        groups = combinations(context.train.table["label"], environment)
        return fit_worst_group(model, groups, self.step_size, context)
