"""SUBG (Idrissi et al., 2022)."""

from dataclasses import dataclass

from cuecheck.data.groups import equal_rows
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective
from cuecheck.training.sampling import Sampling
from cuecheck.treatments.labelled import Labelled


@register("subg", revision=1)
@dataclass(frozen=True)
class SubsampleGroups(Labelled):
    """Trains on as many images of each group as the smallest has."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        rows = equal_rows(context.train, *self.groups(context), context.record.seed)
        context.record.notes.append(f"Equal groups leave {len(rows):,} images.")
        return context.fit(model, Objective(), sampling=Sampling(rows))
