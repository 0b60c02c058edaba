"""DebiAN (Li et al., 2022). Both networks learn from each batch, where the paper alternates."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.feeds import full_precision
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.redrawing import Unconditional

_TINY = 1e-6


def weights_and_loss(right: Tensor, sides: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The classifier's weights and the discoverer's loss.

    `right` is the classifier's probability of the label, and `sides` the discoverer's soft split.
    """
    members = (labels == labels.unique()[:, None]).float()  # [classes present, N]
    plus, minus = (
        (members @ (side * right)) / (members @ side + _TINY) for side in (sides, 1 - sides)
    )
    balance = 1 - (2 * (members @ sides) / members.sum(1) - 1).abs()
    loss = -((plus - minus).abs() + _TINY).log() - (balance + _TINY).log()
    minus_worse = (minus < plus).float() @ members > 0
    return torch.where(minus_worse, 2 - sides, 1 + sides).detach(), loss.mean()


class AgainstDiscoverer(Objective):
    def start(self, student: Student) -> None:
        self.discoverer = copy.deepcopy(student)
        for tensor in self.discoverer.head.parameters():  # a trained head would start saturated
            nn.init.normal_(tensor, std=0.01)

    def forward(self, student: Student, step: Step) -> Tensor:
        inputs = step.inputs()
        losses = functional.cross_entropy(student(inputs), step.labels, reduction="none")
        # A single logit is padded with a constant, which could split nothing.
        scores = self.discoverer.head(self.discoverer.body(inputs)).float()
        sides = scores.gather(1, step.labels[:, None].clamp(max=scores.shape[1] - 1))[
            :, 0
        ].sigmoid()
        with full_precision(losses.device):
            given = (-losses.detach()).exp(), sides, step.labels
            weights, discovery = weights_and_loss(*map(step.whole, given))
        return (step.own(weights) * losses).mean() + discovery


@register("debian", revision=1)
@dataclass(frozen=True)
class Debian(Unconditional):
    """Trains a second network to find the half of each class that fares worse, and stresses it."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        context.record.notes.append("A second network, which finds the groups, trained beside it.")
        return context.fit(model, AgainstDiscoverer())
