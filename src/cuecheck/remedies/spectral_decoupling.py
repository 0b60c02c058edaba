"""Spectral decoupling (Pezeshki et al., 2021), which takes the place of weight decay."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.redrawing import Unconditional


class SmallLogits(Objective):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty

    def forward(self, student: Student, step: Step) -> Tensor:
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
