"""Adversarial training of all layers (Madry et al., 2018) or the last (Nasery et al., 2022)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.adversarial import Epsilon, RobustHead, perturbed
from cuecheck.training.augmentation import refuse_allowed
from cuecheck.training.context import Context, WholeNetwork
from cuecheck.training.objective import Objective, Step, TrainableModel

_PROBE = "attacks"


class AdversarialLoss(Objective):
    def __init__(self, epsilon: float, steps: int) -> None:
        super().__init__()
        self.epsilon, self.steps = epsilon, steps

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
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
        return context.fit(model, AdversarialLoss(self.epsilon, self.steps))


@register("adversarial-head", revision=1)
@dataclass(frozen=True)
class AdversarialHead(RobustHead):
    """Keeps the control's features, and fine-tunes its head on images that PGD has changed.

    The head leans away from fragile features. That cannot help if the shortcut is the sturdier cue.
    """

    @property
    def views(self) -> int:
        return 1 + 2 * self.attack_steps

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_attack(context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        context.record.edits, context.record.unproven = [_PROBE], True
        context.record.probe_edits = [_PROBE] if self.norm == "linf" else []
        return self.fit_robust_head(context.control(), context)
