"""Distillation (Hinton et al., 2015), and DAFT's teacher for it (Nasery et al., 2022)."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.plugins import Need, register
from cuecheck.probing import features
from cuecheck.remedies.baselines import Averaged
from cuecheck.training.adversarial import RobustHead
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, TrainableModel


class DistillationLoss(Objective):
    """τ² KL(teacher ‖ student), both at temperature τ. `targets` has a row for each image."""

    def __init__(self, targets: Tensor, temperature: float) -> None:
        super().__init__()
        self.targets: Tensor = nn.Buffer(targets, persistent=False)
        self.temperature = temperature

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        given = (student(step.inputs()) / self.temperature).log_softmax(1)
        wanted = (self.targets[step.index] / self.temperature).softmax(1)
        return self.temperature**2 * functional.kl_div(given, wanted, reduction="batchmean")


@dataclass(frozen=True)
class Distilling:
    """The settings of every remedy that has a teacher."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    teacher: Annotated[
        str | None,
        Field(description="A MODEL, trained first unless it knows the task. Default: the control."),
    ] = None
    teacher_weights: Annotated[Path | None, Field(description="A checkpoint for it.")] = None
    temperature: Annotated[float, Field(gt=0, description="Softens both sides' logits.")] = 4.0

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if self.teacher_weights and not self.teacher:
            raise InputError(f"teacher_weights names {self.teacher_weights}. Set teacher too.")
        if self.teacher:
            teacher, _ = self._separate(model, context)
            if Need.FEATURES in self.needs and not heads.find_head(teacher):
                raise UnmetNeedError(
                    f"The teacher, {teacher.source}, does not end in an nn.Linear, so it has no "
                    "head to fine-tune. Name another, or use distil."
                )

    def _separate(self, model: Classifier, context: Context) -> tuple[Classifier, Context]:
        def loaded() -> Classifier:
            teacher = load_model(self.teacher or "", weights=self.teacher_weights)
            # One that says nothing of its input is taken to want the student's.
            return teacher if teacher.spec.size else teacher.variant(spec=model.spec)

        assert context.starting, "every mitigation can start a second model"
        try:
            return context.starting(context.once((self.teacher, self.teacher_weights), loaded))
        except InputError as error:
            raise InputError(f"The teacher cannot be used. {error}") from error

    def trained_teacher(self, model: Classifier, context: Context) -> tuple[Classifier, Context]:
        """Returns the trained teacher, and a context whose labels are the teacher's outputs."""
        if not self.teacher:
            return context.control(), context
        teacher, own = self._separate(model, context)
        if own.knows_task:
            context.record.notes.append(f"The teacher, {teacher.source}, came trained.")
            return teacher, own
        key = "teacher", self.teacher, self.teacher_weights
        return own.reusing(key, lambda: own.fit(teacher, Objective(), stage="teacher")), own

    def loss(
        self, model: Classifier, context: Context, logits: Tensor, teaching: Context
    ) -> Objective:
        theirs, ours = (side.train.table["label"] for side in (teaching, context))
        targets = as_outputs(logits.cpu(), theirs, ours, model.outputs)
        return DistillationLoss(targets, self.temperature)


def as_outputs(logits: Tensor, theirs: np.ndarray, ours: np.ndarray, outputs: int) -> Tensor:
    """Puts a teacher's logits in the student's order. An output without a match gets −∞."""
    if logits.shape[1] == outputs and np.array_equal(theirs, ours):
        return logits
    source, target = torch.from_numpy(np.unique(np.stack([theirs, ours]), axis=1))
    moved = logits.new_full((len(logits), outputs), -torch.inf)
    moved[:, target] = logits[:, source]
    return moved


def logits_of_heads(models: Sequence[Classifier], context: Context) -> list[Tensor]:
    """Scores the training images in one pass, for models that differ only in their heads."""
    first, path = models[0], heads.find_head(models[0])
    data, run = context.train.without_masks(), context.run
    with run.progress.task("Computing features", len(data)):
        if not path:
            return [torch.from_numpy(features.outputs(first, data, run))]
        found = features.features_of(first, data, run, {"clean": None})
    inputs = torch.from_numpy(found["clean"])
    layers = [model.module.get_submodule(path) for model in models]
    with torch.no_grad():
        return [heads.as_logits(copy.deepcopy(h).cpu().float()(inputs)) for h in layers]


def right_or_standard(robust: Tensor, standard: Tensor, labels: Tensor) -> Tensor:
    return torch.where((robust.argmax(1) == labels)[:, None], robust, standard)


@register("daft", revision=2)
@dataclass(frozen=True)
class Daft(Averaged, RobustHead, Distilling):
    """Distils from a teacher whose head was fine-tuned under attack, where that head is right."""

    smoothing: Annotated[
        float, Field(ge=0, description="The weight of KL(clean ‖ attacked) in the teacher's loss.")
    ] = 1.0
    robust_share: Annotated[
        float, Field(gt=0, le=10, description="The robust head's steps, over the shared budget.")
    ] = 0.25

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_attack(context)
        self.check_averaging(model, context)
        Distilling.check(self, model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        key = "daft", *(getattr(self, field.name) for field in dataclasses.fields(Daft))
        return context.reusing(key, lambda: self._taught(model, context))

    def _taught(self, model: Classifier, context: Context) -> Classifier:
        teacher, own = self.trained_teacher(model, context)
        steps = max(round(self.robust_share * context.schedule.steps), 1)
        robust = self.fit_robust_head(
            teacher, own, smoothing=self.smoothing, stage="robust head", steps=steps
        )
        standard, sturdy = logits_of_heads([teacher, robust], own)
        labels = torch.from_numpy(own.train.table["label"])
        right = float((sturdy.argmax(1) == labels).float().mean())
        context.record.notes.append(
            f"The robust head taught {right:.0%} of the images. The standard head taught the rest."
        )
        loss = self.loss(model, context, right_or_standard(sturdy, standard, labels), own)
        return self.fit_averaged(model, loss, context)


@register("distil", revision=1)
@dataclass(frozen=True)
class Distil(Distilling):
    """Trains on a teacher's softened answers in place of the labels."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        teacher, own = self.trained_teacher(model, context)
        (logits,) = logits_of_heads([teacher], own)
        return context.fit(model, self.loss(model, context, logits, own))
