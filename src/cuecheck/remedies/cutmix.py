"""CutMix (Yun et al., 2019)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torchvision.transforms import v2

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.mixing import Mixed
from cuecheck.treatments.redrawing import Unconditional


@register("cutmix", revision=1)
@dataclass(frozen=True)
class CutMix(Unconditional):
    """Pastes in a box of another image, and mixes their labels by area."""

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the area is drawn from.")
    ] = 1.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Mixed(v2.CutMix(alpha=self.alpha, num_classes=model.outputs)))
