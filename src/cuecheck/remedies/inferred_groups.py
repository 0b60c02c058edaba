"""Remedies that find the hard images themselves: JTT, EIIL, LfF and DebiAN."""

import copy
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.data.groups import combinations
from cuecheck.data.splitting import Index
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.remedies.group_labels import fit_worst_group
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.feeds import full_precision
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.sampling import Sampling

_DECAY = 0.7

_TINY = 1e-6


def fit_briefly(model: Classifier, context: Context, epochs: float) -> Classifier:
    steps = context.epoch_steps(epochs)
    return context.fit(model, Objective(), stage="first stage", steps=steps, select="last")


@register("jtt", revision=1)
@dataclass(frozen=True)
class JustTrainTwice(Unconditional):
    """Trains briefly, then starts again with extra copies of the images that it got wrong."""

    epochs: Annotated[float, Field(gt=0, description="Of the first stage.")] = 1.0
    copies: Annotated[int, Field(ge=1, le=10000, description="Extra copies of each.")] = 100

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        first = fit_briefly(model, context, self.epochs)
        wrong = run.predict(first, context.train)["prediction"] != context.train.table["label"]
        context.record.notes.append(f"The first stage got {int(wrong.sum()):,} images wrong.")
        rows = np.arange(len(wrong)).repeat(1 + self.copies * wrong)
        return context.fit(model, Objective(), sampling=Sampling(rows))


def scale_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    """Differentiates each image's cross-entropy by a factor on its logits, at 1, as IRM does."""
    return (logits.softmax(1) * (logits - logits.gather(1, labels[:, None]))).sum(1)


@register("eiil", revision=1)
@dataclass(frozen=True)
class Eiil(Unconditional):
    """Trains briefly, infers two environments from that model, then runs GroupDRO on them."""

    epochs: Annotated[float, Field(gt=0, description="Of the first stage.")] = 1.0
    step_size: Annotated[float, Field(ge=0, description="How fast the groups' weights move.")] = (
        0.01
    )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        first = fit_briefly(model, context, self.epochs)

        def work(rows: Index, batch: Batch) -> Arrays:
            slopes = scale_gradient(run.logits(first, batch.images), batch.labels)
            return {"slope": slopes.cpu().numpy()}

        # The soft split's objective is convex, so its maximum is a corner: the slope's sign.
        environment = run.map(first, context.train, work, "eiil")["slope"] > 0
        context.record.notes.append(
            f"The second environment has {int(environment.sum()):,} images."
        )
        groups = combinations(context.train.table["label"], environment)
        return fit_worst_group(model, groups, groups >= 0, self.step_size, context)


class LffLoss(Objective):
    """Trains a biased twin by generalised cross-entropy, and upweights what it finds hard."""

    state_is_shared = True
    labels: Tensor
    averages: Tensor  # [2, images]: each one's loss, biased and main; NaN until it is seen

    def __init__(self, labels: Index, q: float) -> None:
        super().__init__()
        self.q = q
        self.register_buffer("labels", torch.from_numpy(labels), persistent=False)
        self.register_buffer("averages", torch.full((2, len(labels)), torch.nan))

    def start(self, student: TrainableModel) -> None:
        self.biased = copy.deepcopy(student)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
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
        return context.fit(model, LffLoss(context.train.table["label"], self.q))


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


class DebianLoss(Objective):
    """Trains a discoverer to split each class in two, and upweights the half that fares worse."""

    def start(self, student: TrainableModel) -> None:
        self.discoverer = copy.deepcopy(student)
        for tensor in self.discoverer.head.parameters():  # a trained head would start saturated
            nn.init.normal_(tensor, std=0.01)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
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
        return context.fit(model, DebianLoss())
