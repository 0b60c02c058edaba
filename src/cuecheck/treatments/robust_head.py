"""Fine-tuning the last layer on images that are attacked through the frozen network."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.core.need import Need
from cuecheck.learned.attacks import as_fraction
from cuecheck.models.classifier import Classifier
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.adversarial import Norm, attacked
from cuecheck.treatments.cues import refuse_allowed

_PROBE = "attacks"
_USUAL_EPSILON = {"l2": 0.1, "linf": 1 / 255}


class HeadUnderAttack(Objective):
    """Cross-entropy on attacked images, plus `smoothing` times KL(clean ‖ attacked)."""

    def __init__(self, epsilon: float, steps: int, norm: Norm, smoothing: float) -> None:
        super().__init__()
        self.epsilon, self.steps, self.norm, self.smoothing = epsilon, steps, norm, smoothing

    def forward(self, student: Student, step: Step) -> Tensor:
        images = attacked(
            lambda pixels: student(step.traced(pixels)),
            step.batch.images,
            step.labels,
            self.epsilon,
            self.steps,
            self.norm,
        )
        fooled = student(step.encoded(images)).log_softmax(1)
        loss = functional.nll_loss(fooled, step.labels)
        if not self.smoothing:
            return loss
        clean = student(step.inputs()).log_softmax(1)
        apart = functional.kl_div(fooled, clean, reduction="batchmean", log_target=True)
        return loss + self.smoothing * apart


@dataclass(frozen=True)
class RobustHead:
    """The settings of every remedy that trains a head under attack."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    norm: Annotated[Norm, Field(description="In which the attack is bounded.")] = "l2"
    epsilon: Annotated[
        Annotated[float, Field(gt=0)] | None,
        Field(description="The attack's size, for pixels of 0 to 1. Default: 0.1; linf: 1/255."),
        BeforeValidator(as_fraction),
    ] = None
    attack_steps: Annotated[int, Field(ge=1, description="Of PGD, for each batch.")] = 2
    robust_rate: Annotated[
        float, Field(gt=0, description="The learning rate of the head under attack.")
    ] = 0.01

    def check_attack(self, context: Context) -> None:
        refuse_allowed(_PROBE, context)
        if self.norm == "linf" and (self.epsilon or 0) >= 1:
            raise InputError(
                f"An epsilon of {self.epsilon:g} lets every pixel take any value. Pixels run from "
                f"0 to 1, so write {self.epsilon:g}/255."
            )

    def fit_robust_head(
        self,
        model: Classifier,
        context: Context,
        *,
        smoothing: float = 0.0,
        stage: str | None = None,
        steps: int | None = None,
    ) -> Classifier:
        epsilon = self.epsilon or _USUAL_EPSILON[self.norm]
        return context.fit(
            model,
            HeadUnderAttack(epsilon, self.attack_steps, self.norm, smoothing),
            stage=stage,
            steps=steps or context.schedule.steps,
            layers="head",
            select="last",  # clean validation images would choose the head that it started from
            learning_rate=self.robust_rate,
            optimiser="adamw",
        )
