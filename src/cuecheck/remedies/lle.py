"""Last Layer Ensemble (Li et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError
from cuecheck.edits.base import Edit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads, as_logits
from cuecheck.plugins import Need, register
from cuecheck.training.augmentation import (
    Augmentation,
    Swap,
    combined,
    refuse_allowed,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.repair import augmentation_for, usual_targets


class HeadForEachShift(Objective):
    """Head 0 sees unedited images, and each other head one edit. A router learns which is which."""

    def __init__(self, edits: Sequence[Edit], shares: Sequence[float], stop_gradient: bool) -> None:
        """`shares` are the heads' relative numbers of images."""
        super().__init__()
        self.edits, self.stop_gradient = tuple(edits), stop_gradient
        self.shares = np.divide(shares, sum(shares))

    def start(self, student: TrainableModel) -> None:
        assert isinstance(student.head, nn.Linear)
        student.head = RoutedHeads(student.head, len(self.edits) + 1)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        assert isinstance(student.head, RoutedHeads)
        which = step.draws("shift").choice(len(self.shares), len(step.rows), p=self.shares)
        features = student.body(step.inputs((None, *self.edits), which))
        shift = torch.from_numpy(which).to(features.device)
        own = student.head.each(features)[torch.arange(len(shift)), shift]
        routes = student.head.router(features.detach() if self.stop_gradient else features)
        loss = functional.cross_entropy(as_logits(own), step.labels)
        return loss + functional.cross_entropy(routes, shift)


def fit_ensemble(
    model: Classifier,
    augmentations: Sequence[Augmentation],
    context: Context,
    *,
    stop_gradient: bool = True,
    other_class: bool = False,
    joint: bool = True,
    stage: str | None = None,
) -> Classifier:
    edits = [augmentation.edit for augmentation in augmentations]
    shares = [1] * (1 + len(edits))
    swaps = [augmentation for augmentation in augmentations if isinstance(augmentation.edit, Swap)]
    if joint and len(swaps) > 1:  # they touch different pixels, so they cannot interfere
        edits.append(combined(swaps)[0])
        shares.append(len(swaps))
    if other_class:
        edits = [edit.from_other_classes() if isinstance(edit, Swap) else edit for edit in edits]
    objective = HeadForEachShift(edits, shares, stop_gradient)
    return context.fit(model, objective, train=training_images(augmentations, context), stage=stage)


@register("lle", revision=3)
@dataclass(frozen=True)
class LastLayerEnsemble:
    """Fits a head for each kind of edit and one for none, and a router that mixes them."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    shifts: Annotated[
        tuple[str, ...],
        Field(description="Cues and regions to edit. Default: all but colour and texture."),
    ] = ()
    stop_gradient: Annotated[
        bool, Field(description="Keep the router's loss from the features.")
    ] = True
    other_class: Annotated[
        bool, Field(description="Borrow only from other classes, as the paper does.")
    ] = False
    joint: Annotated[
        bool, Field(description="Add a head for all swaps at once, which the paper lacks.")
    ] = True

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self._augmentations(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_ensemble(
            model,
            self._augmentations(model, context),
            context,
            stop_gradient=self.stop_gradient,
            other_class=self.other_class,
            joint=self.joint,
        )

    def _augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        for cue in self.shifts:
            refuse_allowed(cue, context)
        names = dict.fromkeys(self.shifts or usual_targets(context))
        if not names:
            raise UnmetNeedError("--allow leaves it no cue to edit. Name one with lle.shifts.")
        augmentations = [augmentation_for(cue, model, context) for cue in names]
        for augmentation in augmentations:
            refuse_allowed(augmentation.probe or augmentation.cue, context)
        return augmentations if self.shifts else sorted(augmentations, key=lambda one: one.order)
