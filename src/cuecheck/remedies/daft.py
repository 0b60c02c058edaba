"""Distilling adversarially fine-tuned models (Nasery et al., 2022)."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.teaching import Daft


@register("daft", revision=1)
@dataclass(frozen=True)
class DistilRobustTeacher(Daft):
    """Distils from a teacher whose head was fine-tuned under attack, where that head is right."""

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_daft(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return self.daft_student(model, context)
