"""Plain distillation (Hinton et al., 2015)."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.teaching import Distilling, logits_of_heads


@register("distil", revision=1)
@dataclass(frozen=True)
class Distil(Distilling):
    """Trains on a teacher's softened answers in place of the labels."""

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_teacher(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        teacher, own = self.trained_teacher(model, context)
        (logits,) = logits_of_heads([teacher], own)
        return self.distilled(model, context, logits, own)
