"""DAFT, and then FRR. How their authors combined them is not known to us."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.reconstruction import Reconstruction
from cuecheck.treatments.teaching import Daft


@register("frr-daft", revision=1)
@dataclass(frozen=True)
class FrrDaft(Reconstruction, Daft):
    """Distils a student as daft does, and then treats it as frr treats the control."""

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_daft(model, context)
        self.check_stages(context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        student = self.daft_student(model, context)
        last = context.record.stages[-1]
        last.name, last.extra = "student", True
        return self.reconstructed(student, context)
