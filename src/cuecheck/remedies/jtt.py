"""Just Train Twice (Liu et al., 2021)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective
from cuecheck.training.sampling import Sampling
from cuecheck.treatments.first_stage import fit_briefly
from cuecheck.treatments.redrawing import Unconditional


@register("jtt", revision=1)
@dataclass(frozen=True)
class JustTrainTwice(Unconditional):
    """Trains briefly, then starts again with extra copies of the images that it got wrong."""

    epochs: Annotated[float, Field(gt=0, description="Of the first stage.")] = 1.0
    copies: Annotated[int, Field(ge=1, le=10000, description="Extra copies of each.")] = 100

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        first = fit_briefly(model, context, self.epochs)
        wrong = run.predict(first, context.train)["prediction"] != context.train.table["label"]
        context.record.notes.append(f"The first stage got {int(wrong.sum()):,} images wrong.")
        rows = np.arange(len(wrong)).repeat(1 + self.copies * wrong)
        return context.fit(model, Objective(), sampling=Sampling(rows))
