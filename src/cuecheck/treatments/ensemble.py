"""Last Layer Ensemble (Li et al., 2023)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.interventions.base import Intervention
from cuecheck.interventions.recompose import Recompose
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads, as_logits
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.cues import Treatment, contrary, training_images
from cuecheck.treatments.redrawing import combined


class HeadForEachShift(Objective):
    """Head 0 sees unedited images, and each other head one edit. A router learns which is which."""

    def __init__(
        self, edits: Sequence[Intervention], shares: Sequence[float], stop_gradient: bool
    ) -> None:
        """`shares` are the heads' relative numbers of images."""
        super().__init__()
        self.edits, self.stop_gradient = tuple(edits), stop_gradient
        self.shares = np.divide(shares, sum(shares))

    def start(self, student: Student) -> None:
        assert isinstance(student.head, nn.Linear)
        student.head = RoutedHeads(student.head, len(self.edits) + 1)

    def forward(self, student: Student, step: Step) -> Tensor:
        assert isinstance(student.head, RoutedHeads)
        which = step.draws("shift").choice(len(self.shares), len(step.rows), p=self.shares)
        features = student.body(step.inputs((None, *self.edits), which))
        shift = torch.from_numpy(which).to(features.device)
        own = student.head.each(features)[torch.arange(len(shift)), shift]
        routes = student.head.router(features.detach() if self.stop_gradient else features)
        return functional.cross_entropy(as_logits(own), step.labels) + functional.cross_entropy(
            routes, shift
        )


def fit_ensemble(
    model: Classifier,
    treatments: Sequence[Treatment],
    context: Context,
    *,
    stop_gradient: bool = True,
    other_class: bool = False,
    joint: bool = True,
    stage: str | None = None,
) -> Classifier:
    edits = [contrary(treatment) if other_class else treatment.edit for treatment in treatments]
    shares = [1] * (1 + len(edits))
    swaps = [treatment for treatment in treatments if isinstance(treatment.edit, Recompose)]
    if joint and len(swaps) > 1:  # they touch different pixels, so they cannot interfere
        edits.append(combined(swaps)[0])
        shares.append(len(swaps))
    objective = HeadForEachShift(edits, shares, stop_gradient)
    return context.fit(model, objective, train=training_images(treatments, context), stage=stage)
