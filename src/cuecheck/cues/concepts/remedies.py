"""The `object-pool` and `object-teacher` remedies."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cuecheck.cues.concepts.teacher import (
    check_taught,
    check_teacher,
    taught,
    teacher_of,
    teaching_rate,
)
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.objective import Objective


@register("object-pool", revision=1)
@dataclass(frozen=True)
class PoolObjects(Unconditional):
    """Replaces the network with DINOv2, under a head that reads only the object's patches.

    It needs no masks and no images from production, but learns from any that are given.
    """

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        check_teacher(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        teacher = teacher_of(model, context)
        teacher.record_in(context, extra=False)
        context.record.afresh = True
        context.record.notes.append(
            f"This is another network, {teacher.backbone.name}, and its head is fitted in one go. "
            "The train settings do not apply to it."
        )
        return teacher.classifier(model)


@register("object-teacher", revision=1)
@dataclass(frozen=True)
class TeachFromObjects(Unconditional):
    """Also trains on unlabelled images from production, which `object-pool` labels."""

    share: Annotated[
        float, Field(gt=0, lt=1, description="Of each batch, that is from production.")
    ] = 0.75
    learning_rate: Annotated[
        float | None,
        Field(gt=0, description="Default: the control's, but for a head at least a new head's."),
    ] = None

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        check_taught(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        train, sampling = taught(model, context, share=self.share, copies=context.schedule.copies)
        rate = self.learning_rate or teaching_rate(context)
        if rate != context.schedule.learning_rate:
            context.record.notes.append(f"Its learning rate is {rate:g}.")
        return context.fit(model, Objective(), train=train, sampling=sampling, learning_rate=rate)
