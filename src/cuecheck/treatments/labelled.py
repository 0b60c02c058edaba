"""Training that is told, or has guessed, each image's group."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.need import Need
from cuecheck.core.text import counted
from cuecheck.data.groups import attributes_of, complete, equal_weights, groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.training.sampling import Sampling
from cuecheck.treatments.cues import refuse_allowed


@dataclass(frozen=True)
class Labelled:
    """A remedy that needs attributes."""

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
        """Each row's group, and whether all its attributes are known."""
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

    def forward(self, student: Student, step: Step) -> Tensor:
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
