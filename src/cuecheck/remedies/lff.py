"""Learning from Failure (Nam et al., 2020)."""

import copy
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.data.splitting import Index
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.redrawing import Unconditional

_DECAY = 0.7


class AgainstBiased(Objective):
    state_is_shared = True
    labels: Tensor
    averages: Tensor  # [2, images]: each one's loss, biased and main; NaN until it is seen

    def __init__(self, labels: Index, q: float) -> None:
        super().__init__()
        self.q = q
        self.register_buffer("labels", torch.from_numpy(labels), persistent=False)
        self.register_buffer("averages", torch.full((2, len(labels)), torch.nan))

    def start(self, student: Student) -> None:
        self.biased = copy.deepcopy(student)

    def forward(self, student: Student, step: Step) -> Tensor:
        inputs = step.inputs()
        biased, main = (
            functional.cross_entropy(network(inputs), step.labels, reduction="none")
            for network in (self.biased, student)
        )
        losses = step.whole(torch.stack([biased, main], 1).detach()).T
        weights = step.own(self.difficulty(losses, step.whole(step.index)))
        ease = self.q * (-self.q * biased.detach()).exp()
        return (ease * biased).mean() + (weights * main).mean()

    def difficulty(self, losses: Tensor, rows: Tensor) -> Tensor:
        """The biased loss's share of the two, each relative to its class's largest."""
        before = self.averages[:, rows]
        self.averages[:, rows] = torch.where(before.isnan(), losses, losses.lerp(before, _DECAY))
        largest = losses.new_zeros(2, int(self.labels.max()) + 1)
        largest.scatter_reduce_(1, self.labels.expand(2, -1), self.averages.nan_to_num(), "amax")
        biased, main = self.averages[:, rows] / largest[:, self.labels[rows]].clamp_min(1e-12)
        share: Tensor = biased / (biased + main + 1e-8)
        return share


@register("lff", revision=1)
@dataclass(frozen=True)
class LearningFromFailure(Unconditional):
    """Trains a second network to be biased, and stresses the images that it finds hard."""

    q: Annotated[
        float, Field(gt=0, le=1, description="How strongly the second network favours easy images.")
    ] = 0.7

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        context.record.notes.append("A second, biased network trained beside it.")
        return context.fit(model, AgainstBiased(context.train.table["label"], self.q))
