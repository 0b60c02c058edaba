"""MixUp (Zhang et al., 2018)."""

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


@register("mixup", revision=1)
@dataclass(frozen=True)
class MixUp(Unconditional):
    """Blends each image, and its label, with another."""

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the blend is drawn from.")
    ] = 0.2

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Mixed(v2.MixUp(alpha=self.alpha, num_classes=model.outputs)))
