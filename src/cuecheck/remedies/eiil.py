"""Environment inference for invariant learning (Creager et al., 2021)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.data.groups import combinations
from cuecheck.data.splitting import Index
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.first_stage import fit_briefly
from cuecheck.treatments.labelled import fit_worst_group
from cuecheck.treatments.redrawing import Unconditional


def scale_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's derivative of cross-entropy in a factor on its logits, at 1."""
    return (logits.softmax(1) * (logits - logits.gather(1, labels[:, None]))).sum(1)


@register("eiil", revision=1)
@dataclass(frozen=True)
class Eiil(Unconditional):
    """Trains briefly, infers two environments from that model, then runs GroupDRO on them."""

    epochs: Annotated[float, Field(gt=0, description="Of the first stage.")] = 1.0
    step_size: Annotated[float, Field(ge=0, description="How fast the groups' weights move.")] = (
        0.01
    )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        first = fit_briefly(model, context, self.epochs)

        def work(rows: Index, batch: Batch) -> Arrays:
            slopes = scale_gradient(run.logits(first, batch.images), batch.labels)
            return {"slope": slopes.cpu().numpy()}

        # The soft split's objective is convex, so its maximum is a corner: the slope's sign.
        environment = run.map(first, context.train, work, "eiil")["slope"] > 0
        context.record.notes.append(
            f"The second environment has {int(environment.sum()):,} images."
        )
        groups = combinations(context.train.table["label"], environment)
        return fit_worst_group(model, groups, groups >= 0, self.step_size, context)
