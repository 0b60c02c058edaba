"""Feature reconstruction regularisation (Addepalli et al., 2023).

The paper's settings were not to be had. docs/simplicity.md says how ours were chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import as_logits
from cuecheck.plugins import Need, register
from cuecheck.remedies.baselines import Averaged
from cuecheck.remedies.distillation import Daft
from cuecheck.training.context import Context
from cuecheck.training.objective import NewHead, Objective, Step, TrainableModel
from cuecheck.training.schedule import AdamSchedule

Outputs = Literal["logits", "probabilities"]

_DECODER_RATE = 0.01
_BATCHES_JOINED, _FEWEST_HEAD_STEPS = 5, 100
_STRENGTH, _PRETRAINED_STRENGTH = 1.0, 0.1  # a strong pull undoes what pretraining taught
_NORMS = {"1": 1.0, "2": 2.0, "inf": torch.inf}


class ReconstructionLoss(Objective):
    """Cross-entropy, plus `strength` times the error of features decoded from the outputs."""

    state_is_shared = True

    def __init__(self, strength: float, norm: float, outputs: Outputs, steps: int) -> None:
        super().__init__()
        self.strength, self.norm, self.outputs, self.steps = strength, norm, outputs, steps

    def start(self, student: TrainableModel) -> None:
        outputs, features = student.head.get_parameter("weight").shape
        self.decoder = nn.Linear(max(outputs, 2), features)
        # From zero, so that the labels settle the logits' sign. A random decoder settles it first,
        # and half the time backwards.
        nn.init.zeros_(self.decoder.weight)
        nn.init.zeros_(self.decoder.bias)
        self.centre: Tensor = nn.Buffer(torch.zeros(features))
        self.spread: Tensor = nn.Buffer(torch.zeros(()))

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return [(self.decoder, AdamSchedule(_DECODER_RATE, cut=self.steps * 3 // 4))]

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        features = student.body(step.inputs())
        logits = as_logits(student.head(features)).float()
        loss = functional.cross_entropy(logits, step.labels)
        if not self.strength:
            return loss
        return loss + self.strength * self.error(step.whole(features.float()), step.whole(logits))

    def error(self, features: Tensor, logits: Tensor) -> Tensor:
        """Measures the error in units of the first batch's spread, so one strength suits all."""
        with torch.no_grad():
            unset = self.spread == 0
            spread = features.var(0, correction=0).mean().sqrt()
            self.centre = torch.where(unset, features.mean(0), self.centre)
            self.spread = torch.where(unset, spread, self.spread)
        # Softmax ignores the logits' mean, which would carry a feature that no decision uses.
        outputs = logits.softmax(1) if self.outputs == "probabilities" else logits
        decoded = self.decoder(outputs - outputs.mean(1, keepdim=True))
        wanted = (features - self.centre) / self.spread.clamp_min(1e-12)
        errors: Tensor = torch.linalg.vector_norm(wanted - decoded, self.norm, dim=1)
        return errors.mean()


class HeadReconstructionLoss(ReconstructionLoss):
    """FRR-L: a new head on frozen features."""

    def start(self, student: TrainableModel) -> None:
        NewHead().start(student)
        super().start(student)


class BodyReconstructionLoss(ReconstructionLoss):
    """FRR-FLFT: the head stays, and the features move, both as inputs and as targets."""

    def start(self, student: TrainableModel) -> None:
        student.head.requires_grad_(False)
        super().start(student)

    def final_head(self, head: nn.Module) -> nn.Module:
        return head.requires_grad_(True)


@register("frr", revision=2)
@dataclass(frozen=True)
class FeatureReconstruction(Averaged):
    """Asks that the control's features can be decoded from its outputs.

    It fits a new head, and then fine-tunes the features under that head.
    """

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    strength: Annotated[
        float | None,
        Field(ge=0, description="λ; 0 is plain training. Default: 1, or 0.1 for a trained model."),
    ] = None
    p: Annotated[
        Literal["1", "2", "inf"],
        Field(description="The norm of an image's reconstruction error."),
        BeforeValidator(str),
    ] = "inf"
    head_rate: Annotated[
        float, Field(gt=0, description="The new head's learning rate, for one batch.")
    ] = 0.01
    finetune: Annotated[
        bool | None,
        Field(description="Run the second stage. Default: unless only heads are trained."),
    ] = None
    finetune_from: Annotated[
        Outputs, Field(description="What the second stage decodes. The paper decodes logits.")
    ] = "probabilities"
    finetune_pace: Annotated[
        float, Field(gt=0, description="The second stage's learning rate, over the shared one.")
    ] = 0.4
    finetune_share: Annotated[
        float, Field(gt=0, le=10, description="The second stage's steps, over the shared budget.")
    ] = 1.0

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_averaging(model, context)
        if self.finetune and context.schedule.layers == "head":
            raise UnmetNeedError(
                "Its second stage trains the whole network, but the control would train only the "
                "head. Add --set train.layers=all, which holds for both."
            )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return self.reconstructed(context.control(), context)

    def reconstructed(self, model: Classifier, context: Context) -> Classifier:
        schedule, norm = context.schedule, _NORMS[self.p]
        deep = schedule.layers != "head"
        finetune = deep if self.finetune is None else self.finetune
        usual = _STRENGTH if context.from_scratch else _PRETRAINED_STRENGTH
        strength = usual if self.strength is None else self.strength
        # On cached features, a step costs about the same whatever its batch.
        joined = min(max(schedule.steps // _FEWEST_HEAD_STEPS, 1), _BATCHES_JOINED) if deep else 1
        steps = schedule.steps // joined
        model = context.fit(
            model,
            HeadReconstructionLoss(strength, norm, "logits", steps),
            stage="head" if finetune else None,
            layers="head",
            steps=steps,
            batch_size=schedule.batch_size * joined,
            learning_rate=self.head_rate * joined,
            optimiser="adamw",
            shape="one-cycle",  # the head stays as this leaves it, so it must settle
        )
        if not finetune:
            context.record.notes.append("Only FRR's first stage ran, which trains the head.")
            return model
        steps = max(round(self.finetune_share * schedule.steps), 1)
        rate = self.finetune_pace * schedule.learning_rate
        return self.fit_averaged(
            model,
            BodyReconstructionLoss(strength, norm, self.finetune_from, steps),
            replace(context, schedule=replace(schedule, steps=steps, learning_rate=rate)),
        )


@register("frr-daft", revision=2)
@dataclass(frozen=True)
class FrrDaft(FeatureReconstruction, Daft):
    """Distils a student as daft does, and then treats it as frr treats the control."""

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        Daft.check(self, model, context, run)
        FeatureReconstruction.check(self, model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        student = Daft.apply(self, model, context, run)
        last = context.record.stages[-1]
        last.name, last.extra = "student", True
        return self.reconstructed(student, context)
