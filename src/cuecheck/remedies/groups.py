"""Remedies that give more weight to the groups on which a model does badly.

Group DRO, SUBG, DFR and domain independence are told each image's group. JTT, EIIL, LfF and DebiAN
find the hard images themselves.
"""

import copy
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.data.batch import Batch
from cuecheck.data.groups import (
    attributes_of,
    combinations,
    complete,
    domains_of,
    equal_rows,
    equal_weights,
    groups_of,
)
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.training.augmentation import refuse_allowed
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.feeds import Sampling, full_precision
from cuecheck.training.objective import NewHead, Objective, Step, TrainableModel

StepSize = Annotated[float, Field(ge=0, description="How fast the groups' weights move.")]

_DECAY = 0.7

_TINY = 1e-6


@dataclass(frozen=True)
class GroupRemedy:
    """The base of the remedies that make groups from a manifest's attributes."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    attributes: Annotated[
        tuple[str, ...], Field(description="The attributes that make the groups. Default: all.")
    ] = ()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.groups(context)

    def names(self, context: Context) -> list[str]:
        found = attributes_of(context.train, self.attributes)
        for name in found if self.attributes else ():
            refuse_allowed(name, context)
        if not (names := [name for name in found if name not in context.allowed]):
            raise UnmetNeedError("It needs an attribute that --allow does not name.")
        context.uses_labels(names)
        return names

    def groups(self, context: Context, data: ImageSet | None = None) -> tuple[Index, np.ndarray]:
        """Returns each row's group, and whether all of its attributes are known."""
        data, names = context.train if data is None else data, self.names(context)
        if not (known := complete(data, names)).any():
            raise UnmetNeedError(f"No image of {data.source} has all of {listing(names)}.")
        if blank := int((~known).sum()):
            context.record.notes.append(
                f"An attribute is blank for {counted(blank, 'image')}, which no group counts."
            )
        return groups_of(data, names), known


class WorstGroupLoss(Objective):
    """GroupDRO (Sagawa et al., 2020): each group's weight grows with its loss."""

    state_is_shared = True

    def __init__(self, groups: Index, step_size: float) -> None:
        super().__init__()
        count, self.step_size = int(groups.max()) + 1, step_size
        self.groups: Tensor = nn.Buffer(torch.from_numpy(groups), persistent=False)
        self.weights: Tensor = nn.Buffer(torch.full((count,), 1 / count))

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        losses = functional.cross_entropy(student(step.inputs()), step.labels, reduction="none")
        return self.weighted(step.whole(losses), self.groups[step.whole(step.index)])

    def weighted(self, losses: Tensor, groups: Tensor) -> Tensor:
        totals = torch.zeros_like(self.weights).index_add(0, groups, losses)
        means = totals / groups.bincount(minlength=len(totals)).clamp_min(1)
        self.weights = (self.weights.log() + self.step_size * means.detach()).softmax(0)
        return self.weights @ means


def fit_worst_group(
    model: Classifier, groups: Index, known: np.ndarray, step_size: float, context: Context
) -> Classifier:
    sampling = Sampling(weights=equal_weights(groups, known))
    return context.fit(model, WorstGroupLoss(groups, step_size), sampling=sampling)


@register("group-dro", revision=1)
@dataclass(frozen=True)
class GroupDro(GroupRemedy):
    """Draws groups equally, and weights each by how badly it is doing."""

    step_size: StepSize = 0.01

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_worst_group(model, *self.groups(context), self.step_size, context)


@register("subg", revision=1)
@dataclass(frozen=True)
class SubsampleGroups(GroupRemedy):
    """Trains on as many images of each group as the smallest has."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        rows = equal_rows(context.train, *self.groups(context), context.record.seed)
        context.record.notes.append(f"Equal groups leave {len(rows):,} images.")
        return context.fit(model, Objective(), sampling=Sampling(rows))


@register("dfr", revision=1)
@dataclass(frozen=True)
class DeepFeatureReweighting(GroupRemedy):
    """Keeps the control's features, and fits a new head on equal groups."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    images: Annotated[
        Literal["train", "val"],
        Field(description="Fit on these. With val, its validation figures flatter it."),
    ] = "train"
    learning_rate: Annotated[float, Field(gt=0, description="Of the new head.")] = 0.01

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        names = self.names(context)
        if self.images == "val":
            if context.val is None:
                raise UnmetNeedError("dfr.images=val needs validation images: --val DATA.")
            attributes_of(context.val, names)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        data = context.val if self.images == "val" and context.val is not None else context.train
        rows = equal_rows(data, *self.groups(context, data), context.record.seed)
        context.record.notes.append(f"Equal groups leave {len(rows):,} {self.images} images.")
        return context.fit(
            context.control(),
            NewHead(),
            train=data,
            sampling=Sampling(rows),
            layers="head",
            learning_rate=self.learning_rate,
        )


class HeadForEachDomain(Objective):
    def __init__(self, domains: Index) -> None:
        super().__init__()
        self.domains: Tensor = nn.Buffer(torch.from_numpy(domains), persistent=False)

    def start(self, student: TrainableModel) -> None:
        assert isinstance(student.head, nn.Linear)
        # Its router is never trained, so validation sees the plain mean.
        student.head = heads.RoutedHeads(student.head, int(self.domains.max()) + 1)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        assert isinstance(student.head, heads.RoutedHeads)
        each = student.head.each(student.body(step.inputs()))
        own = each[torch.arange(len(each)), self.domains[step.index]]
        return functional.cross_entropy(heads.as_logits(own), step.labels)

    def final_head(self, head: nn.Module) -> nn.Module:
        return heads.linear_form(head)


@register("domain-independent", revision=1)
@dataclass(frozen=True)
class DomainIndependent(GroupRemedy):
    """Trains a head for each combination of attribute values, and averages them."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, HeadForEachDomain(domains_of(context.train, self.names(context))))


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
    step_size: StepSize = 0.01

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
        own = step.labels[:, None].clamp(max=scores.shape[1] - 1)
        sides = scores.gather(1, own)[:, 0].sigmoid()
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
