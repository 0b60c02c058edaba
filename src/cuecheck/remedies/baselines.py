"""Plain training, an ensemble of plainly trained networks, and spectral decoupling."""

import copy
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import derive_seed
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import ensemble_of
from cuecheck.plugins import Need, register
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.objective import Objective, Step, TrainableModel


@register("erm", revision=1)
@dataclass(frozen=True)
class PlainTraining(Unconditional):
    """Plain training: the control that every remedy is set against."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Objective())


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


class SmallLogits(Objective):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        logits = student(step.inputs())
        loss: Tensor = (
            functional.cross_entropy(logits, step.labels) + self.penalty * logits.square().mean()
        )
        return loss


@register("spectral-decoupling", revision=1)
@dataclass(frozen=True)
class SpectralDecoupling(Unconditional):
    """Penalises large logits, so that weaker features keep learning."""

    penalty: Annotated[
        float | None,
        Field(
            ge=0, description="On the mean squared logit. Default: 0.1; 0.0001 above 100 classes."
        ),
    ] = None

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        penalty = self.penalty
        if penalty is None:
            penalty = 0.1 if model.outputs <= 100 else 1e-4
        return context.fit(model, SmallLogits(penalty), weight_decay=0.0)
