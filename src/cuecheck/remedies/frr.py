"""Feature reconstruction regularisation (Addepalli et al., 2023)."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.reconstruction import Reconstruction


@register("frr", revision=1)
@dataclass(frozen=True)
class FeatureReconstruction(Reconstruction):
    """Asks that the control's features can be decoded from its outputs.

    It fits a new head, and then fine-tunes the features under that head.
    """

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_stages(context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return self.reconstructed(context.control(), context)
