"""An ensemble of networks that were trained apart."""

import copy
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field

from cuecheck.core.hashing import derive_seed
from cuecheck.core.need import Need
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import ensemble_of
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective
from cuecheck.treatments.redrawing import Unconditional


def redrawn(model: Classifier, seed: int) -> Classifier:
    """Another draw of random weights. Shuffling them keeps whatever scheme first drew them."""
    other = model.variant(module=copy.deepcopy(model.module))
    generator = torch.Generator().manual_seed(seed)
    for weight in other.parameters():
        if weight.ndim > 1 and weight.requires_grad:
            order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
            weight.data = weight.data.flatten()[order].view(weight.shape)
    return other


@register("ensemble", revision=1)
@dataclass(frozen=True)
class Ensemble(Unconditional):
    """Averages the logits of the control and of further networks, each trained as long.

    It helps when features are about equally simple. Otherwise every member learns the same one.
    """

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    members: Annotated[int, Field(ge=2, le=32, description="With the control.")] = 3

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        members, whole = [context.control()], context.schedule.layers == "all"
        for number in range(2, self.members + 1):
            seed = derive_seed(context.record.seed, "member", number)
            start = redrawn(model, seed) if whole and context.from_scratch else model
            stage = None if number == self.members else f"member {number}"
            members.append(context.fit(start, Objective(), stage=stage, seed=seed))
        return ensemble_of(members, same_features=not whole)
