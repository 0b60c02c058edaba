"""Remedies that are told each image's group: group DRO, SUBG, DFR and domain independence."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.text import counted
from cuecheck.data.groups import (
    attributes_of,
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
from cuecheck.training.context import Context
from cuecheck.training.objective import NewHead, Objective, Step, TrainableModel
from cuecheck.training.sampling import Sampling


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
    groups: Tensor
    weights: Tensor

    def __init__(self, groups: Index, step_size: float) -> None:
        super().__init__()
        count, self.step_size = int(groups.max()) + 1, step_size
        self.register_buffer("groups", torch.from_numpy(groups), persistent=False)
        self.register_buffer("weights", torch.full((count,), 1 / count))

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

    step_size: Annotated[float, Field(ge=0, description="How fast the groups' weights move.")] = (
        0.01
    )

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
    domains: Tensor

    def __init__(self, domains: Index) -> None:
        super().__init__()
        self.register_buffer("domains", torch.from_numpy(domains), persistent=False)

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
