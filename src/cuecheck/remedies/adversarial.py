"""Adversarial training (Madry et al., 2018)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.learned.attacks import Epsilon
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.adversarial import perturbed
from cuecheck.treatments.cues import refuse_allowed
from cuecheck.treatments.whole_network import WholeNetwork

_PROBE = "attacks"


class UnderAttack(Objective):
    def __init__(self, epsilon: float, steps: int) -> None:
        super().__init__()
        self.epsilon, self.steps = epsilon, steps

    def forward(self, student: Student, step: Step) -> Tensor:
        attacked = perturbed(student, step.inputs(), step.labels, self.epsilon, self.steps)
        return functional.cross_entropy(student(attacked), step.labels)


@register("adversarial", revision=1)
@dataclass(frozen=True)
class Adversarial(WholeNetwork):
    """Trains on images that PGD has changed to fool the model."""

    epsilon: Epsilon = 8 / 255
    steps: Annotated[
        int, Field(ge=1, description="Of PGD, for each batch. The usual 7 to 10 cost more.")
    ] = 3

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        refuse_allowed(_PROBE, context)
        super().check(model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        context.record.edits, context.record.probe_edits = [_PROBE], [_PROBE]
        return context.fit(model, UnderAttack(self.epsilon, self.steps))
