"""The `group-dro` remedy."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.labelled import Labelled, fit_worst_group


@register("group-dro", revision=1)
@dataclass(frozen=True)
class GroupDro(Labelled):
    """Draws groups equally, and weights each by how badly it is doing."""

    step_size: Annotated[float, Field(ge=0, description="How fast the groups' weights move.")] = (
        0.01
    )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_worst_group(model, *self.groups(context), self.step_size, context)
