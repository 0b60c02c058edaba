"""The `erm` remedy."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective
from cuecheck.treatments.redrawing import Unconditional


@register("erm", revision=1)
@dataclass(frozen=True)
class PlainTraining(Unconditional):
    """Plain training: the control that every remedy is set against."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Objective())
